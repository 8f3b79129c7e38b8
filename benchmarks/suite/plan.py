"""The sample sizes and repeat counts of a benchmark run."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

Size = tuple[int, int]
"""Width and height."""


@dataclass(frozen=True)
class BenchmarkPlan:
    name: str = "full"
    repeats: int = 2
    """Warm passes, after the first."""
    extra_repeats: int = 2
    """Additional warm passes for a network's cases whose passes are short."""
    samples: dict[str, int] = field(
        default_factory=lambda: {
            "installed": 2,
            "paper": 1,
            "hanet-lite": 32,
            "hanet-lite fixed": 4,
            "prm-lite": 8,
            "hanet": 0,
            "hanet fixed": 2,
            "prm": 0,
            "prm fixed": 2,
            "overhead": 16,
            "hanet-lite drift": 32,
            "prm-lite drift": 32,
        }
    )
    """Test images per case group. 0 skips the group; a group without an entry uses all."""
    slow_pixels: int = 10**9
    """The largest image area on which the baseline networks are timed."""
    include_slow_builds: bool = True
    """Whether to build the stock exports and the INT8 graphs."""
    include_slow_cases: bool = False
    """Whether to time `torch.compile`, DM-Count, `hanet` in INT8, PyTorch's ONNX export at a
    dynamic size, and every model at the largest size."""
    fixed: Size = (864, 576)
    """About the mean of Part A. Every attention module's pool divides it evenly."""
    slow_fixed: Size = (288, 192)
    """The same for HANet."""
    sizes: tuple[Size, ...] = (
        (320, 240),
        (640, 480),
        (1024, 768),
        (1024, 1024),
        (1920, 1080),
        (3840, 2160),
        (9504, 6336),
    )
    latency_seconds: float = 0.6
    """The time per size and model; at least one count is always timed."""
    files: tuple[int, int] = (100, 300)
    matrix: int = 2048
    """The matrix side for a GPU's peak measurement. A CPU gets about as much work."""

    def includes_int8(self, name: str) -> bool:
        """Whether to quantise the network `name`. For `hanet` that takes over a minute."""
        return self.include_slow_cases if name == "hanet" else self.include_slow_builds


FULL = BenchmarkPlan()
EVERY_IMAGE = BenchmarkPlan(
    name="every image",
    samples={},
    repeats=3,
    extra_repeats=3,
    include_slow_cases=True,
    files=(100, 1000),
    slow_fixed=FULL.fixed,
    latency_seconds=10,
    matrix=4096,
)
QUICK = replace(
    FULL,
    name="quick",
    extra_repeats=0,
    samples={
        "installed": 1,
        "paper": 1,
        "lite": 12,
        "hanet-lite": 8,
        "hanet-lite fixed": 0,
        "prm-lite": 8,
        "hanet": 0,
        "hanet fixed": 2,
        "prm": 0,
        "prm fixed": 0,
        "overhead": 8,
        "hanet-nano drift": 8,
        "hanet-lite drift": 8,
        "prm-lite drift": 4,
    },
    slow_pixels=140_000,
    include_slow_builds=False,
    slow_fixed=(192, 144),
    sizes=((320, 240), (1024, 1024), (2560, 1440)),
    latency_seconds=0.1,
    files=(12, 48),
    matrix=1024,
)
