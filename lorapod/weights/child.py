"""The download as a process of its own, which a cancel can kill and whose memory goes with it."""

import sys
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from lorapod.jobfile.schema import BaseWeights
from lorapod.models import MODELS
from lorapod.process.child import run_child
from lorapod.settings import Settings
from lorapod.weights.parts import Part, captioner_part, find_all, parts_of, recovery_part


class Order(BaseModel):
    model: str
    base: BaseWeights
    extra: list[str] = []

    def parts(self, settings: Settings) -> list[Part]:
        return parts_of(settings, MODELS[self.model], self.base, self.extra)


class CaptionerOrder(BaseModel):
    source: str

    def parts(self, settings: Settings) -> list[Part]:
        return [captioner_part(settings, self.source)]


class RecoveryOrder(BaseModel):
    adapter: str

    def parts(self, settings: Settings) -> list[Part]:
        return [recovery_part(settings, self.adapter)]


AnyOrder = Order | CaptionerOrder | RecoveryOrder


def local_paths(parts: list[Part]) -> dict[str, Path] | None:
    """Every part's path, if all of them are on this machine."""
    paths = {name: path for name, path in find_all(parts).items() if path}
    return paths if len(paths) == len(parts) else None


def _download() -> dict[str, Path]:
    from lorapod.weights.download import download_missing

    settings = Settings.from_env()
    order: AnyOrder = TypeAdapter(AnyOrder).validate_json(sys.argv[1])
    return download_missing(settings, order.parts(settings))


if __name__ == "__main__":
    sys.exit(run_child(_download, "weights"))
