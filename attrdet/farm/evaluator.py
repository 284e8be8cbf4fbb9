"""The actor of an evaluation. Importing this imports Ray."""

from typing import Any

from attrdet.farm.actors import Worker


class Evaluator(Worker):
    def build(self, *arguments: Any) -> Any:
        from attrdet.stages import evaluator

        return evaluator.Evaluator(*arguments)
