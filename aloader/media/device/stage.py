"""The loader's stage that turns each ``UnfinishedBatch`` into a tensor, on the current stream."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Any

import numpy as np
import torch

from aloader.errors import require
from aloader.media import finishing
from aloader.media.device.unfinished import FILE, SHAPE, VIEW, UnfinishedBatch
from aloader.media.images import blamed_on, open_image
from aloader.media.specs import Image

_BLOCK = 512
_INTERPRETED_BLOCK = 1 << 14  # Triton's interpreter takes about as long for any size.
_DECODER_THREADS = 4
_log = logging.getLogger("aloader")


def check_can_decode(device: Any) -> None:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if not is_nvidia and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        raise ValueError(
            f'Image(on="device") needs an NVIDIA GPU, and device={str(device)!r} is not one. '
            'Leave on="device" out to decode in the workers'
        )
    _libraries()
    require("simplejpeg", "simplejpeg", 'Image(on="device")')


def _libraries() -> tuple[Any, Any]:
    package = f"nvidia-nvimgcodec-cu{(torch.version.cuda or '13').partition('.')[0]}[all]"
    codec = require("nvidia.nvimgcodec", f"'{package}'", 'Image(on="device")')
    return codec, require("triton", "triton", 'Image(on="device")')


class ImageStage:
    def __init__(self, device: Any) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self._factors: dict[Image, torch.Tensor] = {}
        self._decoder: Any = None
        self._has_warned = False

    def __call__(self, batch: dict[str, Any], keep: list[Any]) -> Any:
        made = dict(batch)
        for name, value in batch.items():
            if type(value) is UnfinishedBatch:
                keep.append(value)
                is_decoded = value.host.spec.on == "host"
                made[name] = self._normalise(value) if is_decoded else self._decode(value, keep)
        return made

    def close(self) -> None:
        self._decoder = None
        self._factors.clear()

    def _normalise(self, batch: UnfinishedBatch) -> torch.Tensor:
        """The product and the sum are rounded apart, as on the host, so the values are the same."""
        spec = batch.host.spec
        factors = self._factors_of(spec)
        factor, offset = factors[..., None, None] if spec.layout == "CHW" else factors
        return torch.mul(batch.pixels, factor).add_(offset).to(getattr(torch, spec.dtype))

    def _decode(self, batch: UnfinishedBatch, keep: list[Any]) -> torch.Tensor:
        spec, table = batch.host.spec, batch.host.table
        if self._decoder is None:
            self._open_decoder()
        views, is_file = table[:, VIEW].copy(), table[:, FILE.stop - 1] > 0
        views[~is_file, 0] += batch.pixels.data_ptr()
        if is_file.any():
            views[is_file, 0] += self._images(batch.host.files, table[is_file], keep)
        height, width = spec.size  # type: ignore[misc]
        planar, block = spec.layout == "CHW", _BLOCK if self._is_cuda else _INTERPRETED_BLOCK
        shape = (3, height, width) if planar else (height, width, 3)
        dtype = getattr(torch, spec.dtype or "uint8")
        out = torch.empty((len(table), *shape), dtype=dtype, device=self._device)
        launch = self._kernel[(len(table) * -(height * width // -block),)]
        launch(self._sent(views), self._factors_of(spec), out, height, width, planar, block)
        return out

    def _images(self, files: np.ndarray, table: np.ndarray, keep: list[Any]) -> list[int]:
        """Decode each row's file to packed RGB bytes, and give their addresses.

        Whole images, since nvImageCodec 0.9 is reported to crash on regions, and leaves those of
        most photos to the CPU under the nvJPEG that torchvision brings.
        """
        sources = [files[start:stop] for start, stop in table[:, FILE].tolist()]
        streams: dict[int, Any] = {}
        for at, source in enumerate(sources):
            with contextlib.suppress(RuntimeError):  # Its parser is stricter than the worker's.
                streams[at] = self._codec.CodeStream(source)
        stream = torch.cuda.current_stream(self._device).cuda_stream if self._is_cuda else 0
        keep.append(streams)
        decoded = self._decoder.decode([*streams.values()], params=self._params, cuda_stream=stream)
        keep.append(images := dict(zip(streams, decoded, strict=True)))
        interface = "__cuda_array_interface__" if self._is_cuda else "__array_interface__"
        addresses, declined = [], 0
        for at, (height, width) in enumerate(table[:, SHAPE].tolist()):
            found = getattr(images.get(at), interface, None)
            packed = None, (3 * width, 3, 1)
            if found and found["shape"] == (height, width, 3) and found["strides"] in packed:
                addresses.append(found["data"][0])
            else:  # The worker has checked that libjpeg reads it.
                data, declined = sources[at].tobytes(), declined + 1
                with blamed_on(f"a JPEG of {len(data):,} bytes", data):
                    pixels = open_image(data).convert("RGB")
                keep.append(sent := self._sent(np.array(pixels)))
                addresses.append(sent.data_ptr())
        if declined > len(sources) // 2 and not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"nvImageCodec failed on {declined} of a batch's {len(sources)} JPEG files, so one "
                "thread decodes them. The GPU may have no memory left outside torch's cache."
            )
        return addresses

    def _open_decoder(self) -> None:
        from aloader.media.device.kernel import resample

        codec, triton = _libraries()
        self._codec, self._kernel = codec, triton.jit(resample)
        self._params = codec.DecodeParams(apply_exif_orientation=False)
        if self._is_cuda:
            self._decoder = codec.Decoder(self._device.index, _DECODER_THREADS)
        else:
            backends = [codec.Backend(codec.BackendKind.CPU_ONLY)]
            self._decoder = codec.Decoder(codec.NVIMGCODEC_DEVICE_CPU_ONLY, 1, backends)

    def _factors_of(self, spec: Image) -> torch.Tensor:
        """Each channel's factor, and then each one's offset."""
        if spec not in self._factors:
            pairs = finishing.factors(spec) if spec.dtype else [(1.0, 0.0)] * 3
            dtype = np.float64 if spec.dtype == "float64" else np.float32
            self._factors[spec] = self._sent(np.array(pairs, dtype).T.copy())
        return self._factors[spec]

    def _sent(self, array: np.ndarray) -> torch.Tensor:
        # torch holds a pinned block back until its copy has ended.
        tensor = torch.from_numpy(array).pin_memory() if self._is_cuda else torch.from_numpy(array)
        return tensor.to(self._device, non_blocking=self._is_cuda)
