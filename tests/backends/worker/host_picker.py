"""`Rows` in plain NumPy: the rule that each device's own code is checked against."""

import numpy as np

from crossdock_backends.worker.runner import IN_ANSWER, LOWEST_LOGPROB, Floats, Picked, Picks, Seen


class HostPicker:
    def __init__(self) -> None:
        self._seats: dict[int, tuple[Floats, Seen]] = {}

    def take_seat(self, seat: int, offsets: Floats, seen: Seen) -> None:
        self._seats[seat] = offsets.copy(), seen.copy()

    def pick(self, logits: Floats, picks: Picks) -> Picked:
        tokens = np.array([self._pick(row, picks, at) for at, row in enumerate(logits)], np.int32)
        if picks.alternatives is None:
            return Picked(tokens, None, None, None)
        shifted = logits - logits.max(1, keepdims=True)
        logprobs = np.maximum(
            shifted - np.log(np.exp(shifted).sum(1, keepdims=True)), LOWEST_LOGPROB
        )
        top = np.argsort(-logprobs, 1, kind="stable")[:, : picks.alternatives].astype(np.int32)
        own = logprobs[range(len(tokens)), tokens]
        return Picked(tokens, own, top, np.take_along_axis(logprobs, top, 1))

    def _pick(self, logits: Floats, picks: Picks, row: int) -> int:
        if not np.isfinite(logits.max()):
            return -1
        if picks.rows.given[row] >= 0:
            return int(picks.rows.given[row])
        seat = self._seats.get(picks.rows.seat[row])
        if seat:
            scale = np.where(seat[1], picks.rows.repetition_penalty[row], np.float32(1))
            logits = np.where(logits > 0, logits / scale, logits * scale) + seat[0]
        if picks.masks is not None:
            bits = np.unpackbits(picks.masks[row].view(np.uint8), bitorder="little")
            logits = np.where(bits[: len(logits)], logits, -np.inf)
        token = _draw(logits, picks, row) if picks.rows.temperature[row] else int(logits.argmax())
        if seat:
            offsets, seen = seat
            presence = 0 if seen[token] == IN_ANSWER else picks.rows.presence_penalty[row]
            offsets[token] -= picks.rows.frequency_penalty[row] + presence
            seen[token] = IN_ANSWER
        return token


def _draw(logits: Floats, picks: Picks, row: int) -> int:
    weights = np.exp((logits - logits.max()) / picks.rows.temperature[row], dtype=np.float64)
    weights[weights < picks.rows.min_p[row]] = 0
    if picks.rows.top_k[row] or picks.rows.top_p[row] < 1:
        ranked = np.sort(weights)[::-1][: int(picks.rows.top_k[row]) or None]
        totals = np.cumsum(ranked)
        weights[weights < ranked[np.searchsorted(totals, picks.rows.top_p[row] * totals[-1])]] = 0
    totals = np.cumsum(weights)
    return int(np.searchsorted(totals, picks.rows.draw[row] * totals[-1], side="right"))
