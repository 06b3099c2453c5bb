"""The batch-size curves of Zhai et al., "Sigmoid Loss for Language Image Pre-Training" (2023)."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Curve:
    title: str
    batch_sizes: tuple[int, ...]
    # ImageNet zero-shot top-1, in percent.
    sigmoid: tuple[float, ...]
    infonce: tuple[float, ...]


CURVES = {
    "siglip": Curve(
        "SigLIP B/16, 3B examples (Table 5)",
        (512, 1024, 2048, 4096, 8192, 32_768, 98_304),
        (51.5, 57.3, 62.1, 65.3, 68.6, 69.9, 69.5),
        (47.7, 53.2, 59.3, 63.8, 66.6, 69.9, 69.7),
    ),
    "siglit": Curve(
        "SigLiT, 900M examples (Table 8)",
        tuple(512 * 2**doublings for doublings in range(10)),
        (75.0, 77.2, 79.3, 80.8, 82.0, 82.7, 83.1, 83.0, 83.1, 82.1),
        (72.8, 76.0, 78.1, 79.8, 81.0, 82.1, 82.7, 82.8, 83.2, 81.7),
    ),
}
