"""What the operator chose. A None is worked out from the model and the device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """The options of `crossdock worker`."""

    framework: str
    model: str
    device: str = "auto"
    dtype: str = "auto"
    served_name: str | None = None
    max_batch: int | None = None
    max_model_len: int | None = None
    step_tokens: int | None = None
    kv_tokens: int | None = None
    static_shapes: bool = False
    prefix_cache: bool = True
    threads: int | None = None

    @property
    def name(self) -> str:
        return self.served_name or self.model
