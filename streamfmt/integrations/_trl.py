"""Lets TRL's SFTTrainer and DPOTrainer, which take only Hugging Face datasets, train on ours."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from streamfmt.datasets.base import SampleSequence

if TYPE_CHECKING:
    _Host = Any
else:
    _Host = object

_TRAINERS = ("SFTTrainer", "DPOTrainer")


class TrlHooks(_Host):  # type: ignore[misc]
    """The part of StreamingTrainerMixin that only TRL's trainers need. With any other it does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__trainer = next((base for base in type(self).__mro__ if is_of_trl(base, *_TRAINERS)), None)
        position = len(args)
        if self.__trainer is not None:
            names = list(inspect.signature(super().__init__).parameters)
            names = names if "train_dataset" in names else list(inspect.signature(self.__trainer).parameters)
            position = names.index("train_dataset")
        dataset = args[position] if position < len(args) else kwargs.get("train_dataset")
        if self.__trainer is None or not isinstance(dataset, SampleSequence):
            super().__init__(*args, **kwargs)
            return
        from streamfmt.integrations._trl_samples import StandIn

        stand_in = StandIn(dataset)
        if position < len(args):
            super().__init__(*args[:position], stand_in, *args[position + 1 :], **kwargs)
        else:
            super().__init__(*args, **kwargs | {"train_dataset": stand_in})
        self.train_dataset = stand_in.real

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Return a dataset as TRL prepares it. Ours are prepared sample by sample, as they are read."""
        prepare = super()._prepare_dataset
        if self.__trainer is None:
            return prepare(dataset, *args, **kwargs)
        from streamfmt.integrations._trl_samples import StandIn, prepared

        if isinstance(dataset, StandIn):
            dataset.real = TrlHooks._prepare_dataset(self, dataset.real, *args, **kwargs)
            return dataset
        if not isinstance(dataset, SampleSequence):
            return prepare(dataset, *args, **kwargs)
        processor, settings, *rest = args
        return prepared(
            dataset,
            lambda stream, changed: prepare(stream, processor, changed, *rest, **kwargs),
            settings,
            for_sft=self.__trainer.__name__ == "SFTTrainer",
        )

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], collator: Any) -> None:
        # Ours have no `column_names`, and their masks become labels even without preparation.
        others = {
            name: dataset for name, dataset in datasets.items() if not isinstance(dataset, SampleSequence)
        }
        super()._reject_skip_prepare_without_labels(others, collator)


def is_of_trl(kind: type, *names: str) -> bool:
    """Say if a class is one of TRL's own, without importing TRL."""
    return kind.__module__.startswith("trl.") and kind.__name__ in names
