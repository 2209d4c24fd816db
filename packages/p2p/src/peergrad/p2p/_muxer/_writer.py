"""How much bulk data a connection hands over at once, with no I/O.

Large frames and a deep queue in the kernel cost less for each byte, but a heartbeat has to wait
behind them. So both are sized in time, by the rate at which the connection has been sending.
"""

from peergrad.p2p._security._noise import MAX_PLAINTEXT_BYTES
from peergrad.p2p._transport._socket import UNSENT_BYTES
from peergrad.utils import Clock

BURST_SECONDS = 0.025
MAX_BURST_BYTES = 2**21
# Frames are whole Noise messages, so that each can be decrypted in place.
MIN_FRAME_MESSAGES = 4
MAX_FRAME_MESSAGES = 16
# A sample is more than the buffers could have swallowed, unless it takes this long to send.
BURSTS_PER_SAMPLE = 4
MAX_SAMPLE_SECONDS = 0.5


class SendPacer:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._sample_began_at = clock()
        self._sample_bytes = 0
        self.unsent_bytes = UNSENT_BYTES
        """What may wait in the kernel."""
        self.frame_bytes = MIN_FRAME_MESSAGES * MAX_PLAINTEXT_BYTES

    def note_sent(self, size: int) -> bool:
        """Tells whether the sizes have changed. They fall at once, and at most double."""
        self._sample_bytes += size
        now, before = self._clock(), self.unsent_bytes
        seconds = now - self._sample_began_at
        if self._sample_bytes < BURSTS_PER_SAMPLE * before and seconds < MAX_SAMPLE_SECONDS:
            return False
        wanted = int(self._sample_bytes * BURST_SECONDS / max(seconds, BURST_SECONDS))
        self.unsent_bytes = max(min(wanted, 2 * before, MAX_BURST_BYTES), UNSENT_BYTES)
        messages = min(self.unsent_bytes // MAX_PLAINTEXT_BYTES, MAX_FRAME_MESSAGES)
        self.frame_bytes = max(messages, MIN_FRAME_MESSAGES) * MAX_PLAINTEXT_BYTES
        self._sample_began_at, self._sample_bytes = now, 0
        return self.unsent_bytes != before
