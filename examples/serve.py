"""Classify posted images of digits, with an aiohttp server that batches its requests.

    python examples/serve.py [--port 8080]
    curl --data-binary @digit.png http://127.0.0.1:8080/classify

Post a PNG or JPEG of one light digit on a dark ground. The answer is JSON: the `label`, and the
8 by 8 `pixels` that the model saw. A corrupt image gets 400, one that is too large 413, and any
request 503 while the server is overloaded. Ctrl-C or SIGTERM answers what was accepted, and exits.

The model is trained at the start on scikit-learn's handwritten digits, which are by E. Alpaydin
and C. Kaynak, from the UCI Machine Learning Repository.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import io
import os
import signal
import sys
from collections.abc import AsyncIterator
from functools import partial

# The model is too small to gain from NumPy's threads, which would spin on the workers' cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import uvloop
from aiohttp import web
from digits import SIZE, Model, features
from PIL import Image, ImageOps
from sklearn.datasets import load_digits

import aloader

HOST = "127.0.0.1"
MAX_BYTES = 1 << 20
MAX_PIXELS = 2048 * 2048  # A small file can hold a huge image.


class Refused(Exception):
    """An image that can't be used. Its arguments are an HTTP status and the reason."""


def train() -> Model:
    digits = load_digits()
    x = np.stack([features(image) for image in np.rint(digits.images * (255 / 16))])
    model, rng = Model(SIZE * SIZE, 10), np.random.default_rng(0)
    for rows in rng.integers(len(x), size=(1000, 32)):
        model.step(x[rows], digits.target[rows])
    return model


def decode(body: bytes) -> np.ndarray:
    """Runs in the workers, on each request. What it raises reaches that request alone."""
    Image.MAX_IMAGE_PIXELS = None  # Pillow's own check would come before the stricter one here.
    try:
        with Image.open(io.BytesIO(body), formats=["PNG", "JPEG"]) as image:
            if image.width * image.height > MAX_PIXELS:  # Only the header has been read.
                raise Refused(413, f"the image has more than {MAX_PIXELS} pixels")
            return np.asarray(ImageOps.fit(image.convert("L"), (SIZE, SIZE)))
    except (OSError, SyntaxError, ValueError) as error:
        raise Refused(400, "the body is not a whole PNG or JPEG image") from error


def classify(model: Model, images: np.ndarray) -> dict[str, np.ndarray]:
    """Runs on a thread, on each batch. Every request gets its own row of both arrays."""
    labels = model.predict(np.stack([features(image) for image in images]))
    return {"label": labels, "pixels": images}


async def respond(batcher: aloader.Batcher, request: web.Request) -> web.Response:
    try:
        row = await batcher.submit(await request.read())
    except web.HTTPRequestEntityTooLarge:
        return failure(413, f"the body has more than {MAX_BYTES} bytes")
    except Refused as error:
        return failure(*error.args)
    except aloader.Overloaded:
        return failure(503, "the server is overloaded", {"Retry-After": "1"})
    return web.json_response({"label": int(row["label"]), "pixels": row["pixels"].tolist()})


def failure(status: int, reason: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": reason}, status=status, headers=headers)


@contextlib.asynccontextmanager
async def listening(batcher: aloader.Batcher, port: int) -> AsyncIterator[str]:
    """Serve, and give the address. Leaving stops listening, and waits for the open requests."""
    app = web.Application(client_max_size=MAX_BYTES)
    app.router.add_post("/classify", partial(respond, batcher))
    # Without handler_cancellation, a request would keep its place after its client had gone.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=10)
    await runner.setup()
    try:
        await web.TCPSite(runner, HOST, port, backlog=1024).start()
        yield f"http://{HOST}:{runner.addresses[0][1]}/classify"
    finally:
        await runner.cleanup()


async def serve(port: int, max_pending: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    batcher = aloader.Batcher(
        partial(classify, train()),
        batch_size=32,
        transform=decode,
        max_pending=max_pending,
        timeout=10,
    )
    # The server closes first, while the batcher can still answer its open requests.
    async with batcher, listening(batcher, port) as address:
        print(f"listening on {address}", flush=True)
        await stop.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify posted images of digits.")
    add = parser.add_argument
    add("--port", type=int, default=8080, help="0 picks a free one (default: 8080)")
    add("--max-pending", type=int, default=256, help="unanswered requests allowed (default: 256)")
    arguments = parser.parse_args()
    if not 0 <= arguments.port <= 65535 or arguments.max_pending < 1:
        parser.error("--port must be from 0 to 65535, and --max-pending positive")
    try:
        uvloop.run(serve(arguments.port, arguments.max_pending))
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
