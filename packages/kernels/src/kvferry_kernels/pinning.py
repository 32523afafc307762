"""Pin a pool piece by piece, on a thread that runs beside the device's own memory."""

import logging
import threading
import time

import numpy as np

from kvferry.config.sizes import format_size
from kvferry_kernels.blocks import Ids
from kvferry_kernels.devices.base import Device

logger = logging.getLogger(__name__)

_PIECES_BETWEEN_REPORTS = 64


class Pinning:
    def __init__(
        self, device: Device, address: int, size: int, piece_bytes: int, pause: float | None = None
    ) -> None:
        """Returns when all is pinned, or with a `pause`, when the first and last pieces are.

        The rest follow in the background, each after `pause` times as long as the one before
        took: pinning holds a driver lock that the model's launches need too. If this raises,
        nothing stays pinned.
        """
        self._device, self._address, self._size = device, address, size
        self._piece_bytes, self._pause = piece_bytes, pause
        self._pinned = np.zeros(-(-size // piece_bytes), np.bool_)
        self.is_addressable, self.is_complete = True, False
        self._error: BaseException | None = None
        self._has_begun, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvferry-pinning", daemon=True)
        self._thread.start()
        self._has_begun.wait()
        if self._error:
            self.undo()
            raise self._error

    def covers(self, offsets: Ids) -> bool:
        return bool(self._pinned[offsets // self._piece_bytes].all())

    def undo(self) -> None:
        self._stop.set()
        self._thread.join()
        for piece in np.flatnonzero(self._pinned).tolist():
            self._pinned[piece] = False
            self._device.unpin(self._address + piece * self._piece_bytes)

    def _run(self) -> None:
        pieces = range(len(self._pinned))
        # The self-test uses both ends, and slots are handed out from the start.
        later = pieces[1:-1] if self._pause is not None else range(0)
        try:
            self._device.prepare_to_pin()
            for piece in pieces:
                if piece not in later:
                    self.is_addressable &= self._pin(piece)
            self.is_complete = not later
        except BaseException as error:
            self._error = error
            return
        finally:
            self._has_begun.set()
        try:
            self._pin_in_background(later)
        except Exception as error:
            logger.warning(
                "kvferry could pin only %s of its pool (%s). Copies to the rest are slower and "
                "block the model. Lower host.size.",
                format_size(self._pinned.sum() * self._piece_bytes),
                error,
            )

    def _pin_in_background(self, pieces: range) -> None:
        seconds = 0.0
        for piece in pieces:
            if self._stop.wait(seconds * (self._pause or 0)):
                return
            start = time.perf_counter()
            self._pin(piece)
            seconds = time.perf_counter() - start
            self.is_complete = piece == pieces[-1]
            if self.is_complete or piece % _PIECES_BETWEEN_REPORTS == 0:
                done = self._size if self.is_complete else piece * self._piece_bytes
                logger.info("kvferry has pinned %s of %s.", *map(format_size, (done, self._size)))

    def _pin(self, piece: int) -> bool:
        start = piece * self._piece_bytes
        addressable = self._device.pin(
            self._address + start, min(self._piece_bytes, self._size - start)
        )
        self._pinned[piece] = True
        return addressable
