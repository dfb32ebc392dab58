"""What `wl.calibrate` did to each convolution."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    _model: str
    _images: int
    _error: float
    _reasons: dict[str, str | None]  # by convolution, and None for an 8-bit one

    def as_dict(self) -> dict[str, Any]:
        """The report as plain data: model, images, error, quantized (names) and unquantized (name and reason).

        `error` is the RMS error of the output on the later half of the images, relative to the fp32 output's RMS.
        """
        return {
            "model": self._model,
            "images": self._images,
            "error": self._error,
            "quantized": [name for name, reason in self._reasons.items() if not reason],
            "unquantized": [{"name": name, "reason": reason} for name, reason in self._reasons.items() if reason],
        }

    def __repr__(self) -> str:
        reasons = list(self._reasons.values())
        lines = [
            f"{self._model}: {reasons.count(None)} of {len(reasons)} convolutions are 8-bit",
            f"Calibrated on {self._images} image{'s' * (self._images != 1)}. On the later half, the output differs "
            f"from fp32's by {self._error:.1%}.",
        ]
        for reason in dict.fromkeys(filter(None, reasons)):
            lines += [
                "",
                f"Not 8-bit: {reason}",
                *(f"  {name}" for name, why in self._reasons.items() if why == reason),
            ]
        return "\n".join(lines)
