"""The server as a script, and in this process where a test has to hold its model still."""

import asyncio
import contextlib
import importlib
import io
import os
import re
import signal
import socket
import sys
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import psutil
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import aloader
from tests import resources
from tests.scripts import ROOT, in_own_group
from tests.support import soon

EXAMPLES = ROOT / "examples"
DIGITS = load_digits()
IMAGES = np.rint(DIGITS.images * (255 / 16)).astype(np.uint8)


def encoded(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def launched(port=0):
    command = [sys.executable, EXAMPLES / "serve.py", "--port", str(port)]
    return in_own_group(command, {**os.environ, "PYTHONWARNINGS": "error"})


def address_of(process):
    line = process.stdout.readline()
    found = re.fullmatch(r"listening on (http://127\.0\.0\.1:\d+/classify)\n", line)
    assert found, line or process.stderr.read()
    return found[1]


def assert_exits_quietly(process):
    assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 0


@pytest.fixture
def address():
    with launched() as process:
        yield address_of(process)
        process.terminate()
        assert_exits_quietly(process)


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Or importing would set it for all later tests.
    return importlib.import_module("serve")


async def post(address, body):
    """One client, on a connection of its own."""
    async with aiohttp.request("POST", address, data=io.BytesIO(body)) as response:
        return response.status, await response.json()


@contextlib.asynccontextmanager
async def impatient_client(address, body, withheld=0):
    """Sends a request, less its last `withheld` bytes, and hangs up without reading."""
    url = urlsplit(address)
    _, writer = await asyncio.open_connection(url.hostname, url.port)
    head = f"POST {url.path} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
    try:
        writer.write(head.encode() + body[: len(body) - withheld])
        await writer.drain()
        yield
    finally:
        writer.close()
        await writer.wait_closed()


def assert_answers(reply, number):
    status, answer = reply
    assert status == 200, answer
    assert answer["pixels"] == IMAGES[number].tolist()


class Held:
    """A batcher whose model waits to be released, and which counts the requests inside it."""

    def __init__(self, serve, max_pending):
        self.entered, self.released = asyncio.Event(), asyncio.Event()
        self.seen, self.waiting = [], 0
        self.batcher = aloader.Batcher(
            self.model, batch_size=4, transform=serve.decode, max_pending=max_pending, workers=1
        )

    async def model(self, images):
        self.seen += images.tolist()
        self.entered.set()
        await self.released.wait()
        return {"label": np.zeros(len(images), int), "pixels": images}

    async def submit(self, body):
        self.waiting += 1
        try:
            return await self.batcher.submit(body)
        finally:
            self.waiting -= 1

    async def __aenter__(self):
        await self.batcher.__aenter__()
        return self

    async def __aexit__(self, *exception):
        self.released.set()
        await self.batcher.aclose()


async def test_each_of_200_concurrent_clients_gets_its_own_answer(address):
    # No two images are alike, so the pixels in an answer tell apart requests with one label.
    assert len({image.tobytes() for image in IMAGES[:600]}) == 600
    correct = []

    async def client(number):
        body = encoded(IMAGES[number])
        if number % 10 == 3:
            status, answer = await post(address, body[:60] if number % 20 == 3 else b"no image")
            assert (status, list(answer)) == (400, ["error"])
        elif number % 10 == 7:
            async with impatient_client(address, body, withheld=20 if number % 20 == 7 else 0):
                pass
        else:
            reply = await post(address, body)
            assert_answers(reply, number)
            correct.append(reply[1]["label"] == DIGITS.target[number])

    for first in (0, 200, 400):
        async with asyncio.TaskGroup() as clients:
            for number in range(first, first + 200):
                clients.create_task(client(number))
    assert len(correct) == 480
    assert np.mean(correct) >= 0.97


async def test_images_within_the_limits_are_classified_and_others_refused(address, serve):
    large = np.kron(IMAGES[0], np.ones((256, 256), np.uint8))
    assert large.size == serve.MAX_PIXELS
    for body in (encoded(large), encoded(np.dstack([large[::8, ::8]] * 3), "JPEG")):
        status, answer = await post(address, body)
        assert (status, answer["label"]) == (200, DIGITS.target[0])

    for body, expected, cause in [
        (bytes(serve.MAX_BYTES + 1), 413, "bytes"),
        (encoded(np.zeros((2049, 2048), np.uint8)), 413, "pixels"),
        (encoded(IMAGES[0], "BMP"), 400, "PNG or JPEG"),
        (b"", 400, "PNG or JPEG"),
    ]:
        status, answer = await post(address, body)
        assert status == expected
        assert cause in answer["error"]
    assert_answers(await post(address, encoded(IMAGES[1])), 1)


async def test_an_overloaded_server_answers_503_and_recovers(serve):
    async with Held(serve, max_pending=3) as held, serve.listening(held, 0) as address:
        accepted = asyncio.gather(*(post(address, encoded(image)) for image in IMAGES[:3]))
        await soon(lambda: held.waiting == 3)
        async with aiohttp.request("POST", address, data=encoded(IMAGES[3])) as response:
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
        held.released.set()
        for number, reply in enumerate(await accepted):
            assert_answers(reply, number)
        assert_answers(await post(address, encoded(IMAGES[3])), 3)


async def test_a_client_that_hangs_up_gives_up_its_place(serve):
    async with Held(serve, max_pending=2) as held, serve.listening(held, 0) as address:
        first = asyncio.create_task(post(address, encoded(IMAGES[0])))
        await held.entered.wait()
        async with impatient_client(address, encoded(IMAGES[1])):
            await soon(lambda: held.waiting == 2)
        await soon(lambda: held.waiting == 1)
        held.released.set()
        assert_answers(await first, 0)
        assert_answers(await post(address, encoded(IMAGES[2])), 2)
    assert held.seen == IMAGES[[0, 2]].tolist()


async def test_closing_answers_a_request_that_was_accepted(serve):
    async with Held(serve, max_pending=1) as held, contextlib.AsyncExitStack() as server:
        address = await server.enter_async_context(serve.listening(held, 0))
        reply = asyncio.create_task(post(address, encoded(IMAGES[0])))
        await held.entered.wait()
        closing = asyncio.create_task(server.aclose())
        port, own = urlsplit(address).port, psutil.Process()
        await soon(
            lambda: (
                (psutil.CONN_LISTEN, port)
                not in [(each.status, each.laddr.port) for each in own.net_connections("tcp")]
            )
        )
        held.released.set()
        assert_answers(await reply, 0)
        await closing


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM)],
    ids=["Ctrl-C", "SIGTERM", "SIGTERM to the group"],
)
def test_a_signal_ends_the_server_and_its_workers_quietly(send, number):
    with launched() as process:
        assert_answers(asyncio.run(post(address_of(process), encoded(IMAGES[0]))), 0)
        workers = psutil.Process(process.pid).children(recursive=True)
        assert workers
        send(process.pid, number)
        assert_exits_quietly(process)
    assert all(resources.is_gone(worker.pid) for worker in workers)


def test_a_port_in_use_gets_a_one_line_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, launched(taken.getsockname()[1]) as run:
        out, err = run.communicate(timeout=120)
    assert (run.returncode, out) == (1, "")
    assert re.fullmatch("error: .*in use.*\n", err)
