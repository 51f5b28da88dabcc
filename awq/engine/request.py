"""What a caller asks the engine to generate."""

from dataclasses import dataclass, field, replace

from awq.engine.sampler import SamplingParams


@dataclass(frozen=True)
class Request:
    """A batch of prompts that are continued with the same settings."""

    prompts: list[list[int]]  # without padding
    max_new_tokens: int
    min_new_tokens: int = 0
    sampling: SamplingParams = field(default_factory=SamplingParams)
    chunk_tokens: int | None = None  # the most that one prefill pass takes; None for the device's default

    @property
    def longest(self) -> int:
        return max(map(len, self.prompts))

    def continued(self, steps: list[list[int]]) -> "Request":
        """The request that remains once these steps' tokens are part of the prompts."""
        return replace(
            self,
            prompts=[[*prompt, *(tokens[row] for tokens in steps)] for row, prompt in enumerate(self.prompts)],
            max_new_tokens=self.max_new_tokens - len(steps),
            min_new_tokens=max(0, self.min_new_tokens - len(steps)),
        )
