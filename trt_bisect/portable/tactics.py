"""Keep the builder from choosing some tactics."""

from typing import Any, Dict, List


def refuse_tactics(trt: Any, config: Any, settings: Dict[str, Any]) -> None:
    refused = {int(text, 16) for text in settings.get("refused_tactics", ())}
    if not refused or not hasattr(config, "algorithm_selector"):
        return

    class Selector(trt.IAlgorithmSelector):  # type: ignore[misc]
        def select_algorithms(self, context: Any, choices: Any) -> List[int]:
            # The builder gives a tactic with a sign, and the inspector without.
            tactics = [each.algorithm_variant.tactic % 2**64 for each in choices]
            others = [index for index, each in enumerate(tactics) if each not in refused]
            return others or list(range(len(tactics)))

        def report_algorithms(self, contexts: Any, choices: Any) -> None:
            pass

    config.algorithm_selector = Selector()
