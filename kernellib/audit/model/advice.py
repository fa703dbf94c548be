"""Advice in the words of the interface that the user has in hand: flags, keywords, or the keys of a survey's file."""

from dataclasses import dataclass, replace

from kernellib.audit.model.runs import FIRST_CONFIG_ONLY, OUT_OF_TIME, OUT_OF_TIME_FOR_CONFIGS, Ending


@dataclass(frozen=True)
class Advice:
    timeout: str
    first_config: str
    stepped_range: str

    def added_to(self, ending: Ending) -> Ending:
        """The worker says what happened, and only its caller knows how the user can change that."""
        advised = {
            OUT_OF_TIME: f"{OUT_OF_TIME} A larger {self.timeout} gives it longer.",
            OUT_OF_TIME_FOR_CONFIGS: f"{OUT_OF_TIME_FOR_CONFIGS} A larger {self.timeout} gives it longer, and "
            f"{self.first_config} audits the first alone. The kernels that were compiled are kept for the next run.",
            FIRST_CONFIG_ONLY: f"{FIRST_CONFIG_ONLY} Without {self.first_config}, all are audited.",
        }
        gaps = tuple(replace(gap, reason=advised.get(gap.reason, gap.reason)) for gap in ending.gaps)
        return replace(ending, gaps=gaps, notes=tuple(advised.get(note, note) for note in ending.notes))

    def on_hurrying(self) -> str:
        return f"Each size takes long, so fewer were tried than usual. A larger {self.timeout} tries more."

    def on_leaving_out_configs(self, n_sizes: int) -> str:
        return (
            f"At {n_sizes} more sizes, there was time for the first autotune configuration only, and it has no fault. "
            f"They do not count as tried. A larger {self.timeout} audits more of them."
        )

    def on_raising(self, n_raised: int, n_tried: int) -> str:
        advice = f"Narrow the range, or give it a step, as in {self.stepped_range}."
        return f"\n\nIt raised at {n_raised} of the {n_tried} sizes tried. {advice}" if n_raised < n_tried else ""


FOR_PYTHON = Advice("timeout=", "all_configs=False", "range(64, 100_000, 64)")
FOR_THE_COMMAND = Advice("--timeout", "--first-config", "64..100000:64")
FOR_A_SURVEY = Advice("timeout in the survey's file", "all_configs = false", '"64..100000:64"')
FOR_PYTEST = replace(FOR_PYTHON, first_config="--kernel-audit-first-config")
