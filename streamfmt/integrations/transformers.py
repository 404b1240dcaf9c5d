"""A transformers Trainer that reads streamfmt datasets through a StreamingDataLoader."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from streamfmt.datasets.base import SampleSequence
from streamfmt.datasets.packing.table import MASK, POSITIONS
from streamfmt.errors import ColumnError, OptionError, StateError, StreamfmtWarning
from streamfmt.integrations._causal_lm import causal_lm_collate
from streamfmt.integrations._evaluation import EvaluationLoader
from streamfmt.integrations._resuming import STATE_FILE, EvenEpochs, resume
from streamfmt.integrations._trl import TrlHooks, is_of_trl
from streamfmt.integrations.accelerate import _PreparedLoader, prepare_loader
from streamfmt.loader.loader import StreamingDataLoader
from streamfmt.options import suggest

__all__ = ["StreamingTrainer", "StreamingTrainerMixin", "causal_lm_collate"]

# The loader's options on which TrainingArguments have no say.
_FREE_OPTIONS = (
    *("group_by", "length", "max_batch_length", "num_threads"),
    *("on_error", "ranks_per_node", "shuffle_blocks", "timeout", "worker_init_fn"),
)
_SFT_COLLATOR = "DataCollatorForLanguageModeling"
_RESUME_HOOKS = ("_init_training_state", "get_resumed_dataloader")

if TYPE_CHECKING:
    _Host = Trainer
else:
    _Host = TrlHooks


class StreamingTrainerMixin(_Host):
    """Gives a Trainer subclass streamfmt's order, read-ahead, exact evaluation and instant resume.

    List it first. It also suits TRL's SFTTrainer and DPOTrainer. Any other kind of dataset is loaded as the
    subclass would load it.

    >>> class Translator(StreamingTrainerMixin, Seq2SeqTrainer): ...

    Args:
        loader_options: Options of StreamingDataLoader that TrainingArguments lack: `group_by`, `length`,
            `max_batch_length`, `num_threads`, `shuffle_blocks`, `on_error`, `ranks_per_node`, `timeout` and
            `worker_init_fn`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(StreamingTrainerMixin)]:
            raise OptionError(
                f"{cls.__name__} lists StreamingTrainerMixin after its Trainer, where it would do nothing. "
                "List the mixin first."
            )

    def __init__(self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self.__options = _check_options(loader_options)
        # The loader of the run that is under way, and its state before the global step that was last begun.
        self.__training: _PreparedLoader | None = None
        self.__state_before_step: tuple[int, dict[str, Any]] | None = None
        self.__starting = False
        self.__evaluations: dict[str | None, EvaluationLoader] = {}
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        """Return the loader of the training set."""
        starting, self.__starting = self.__starting, False
        dataset, args = self.train_dataset, self.args
        if not isinstance(dataset, SampleSequence):
            return super().get_train_dataloader()
        strategy = getattr(args, "train_sampling_strategy", "random")
        custom_sampler = type(self)._get_train_sampler is not Trainer._get_train_sampler
        if custom_sampler or strategy not in ("random", "sequential"):
            cause = "the sampler of its subclass" if custom_sampler else f"the strategy {strategy!r}"
            warnings.warn(
                f"Training follows {cause}, so it reads by random access, without streamfmt's order and "
                'read-ahead. For those, use the Trainer\'s own sampler and train_sampling_strategy="random".',
                StreamfmtWarning,
                stacklevel=2,
            )
            return super().get_train_dataloader()
        loader = self.__loader(
            dataset,
            "Training",
            batch_size=self.__rank_batch(self._train_batch_size),
            shuffle=strategy == "random",
            drop_last=args.dataloader_drop_last,
        )
        prepared = prepare_loader(self.accelerator, loader, checkpoint=False)
        if starting:
            if loader._grouping is not None and dataset._mixture.recipe is not None:
                prepared = EvenEpochs(self.accelerator, loader)
            self.__training = prepared
        return prepared

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the loader of an evaluation set, which may be given by its name."""
        name = eval_dataset if isinstance(eval_dataset, str) else None
        dataset: Any = self.eval_dataset if eval_dataset is None or name is not None else eval_dataset
        dataset = dataset if name is None else dataset[name]
        if not isinstance(dataset, SampleSequence):
            return super().get_eval_dataloader(eval_dataset)
        loader = self.__evaluations.pop(name, None)
        if loader is None or loader.dataset is not dataset:
            if loader is not None:
                loader.close()
            loader = self.__evaluation(dataset, "Evaluation")
        if self.args.dataloader_persistent_workers:
            self.__evaluations[name] = loader
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the loader of a test set."""
        if not isinstance(test_dataset, SampleSequence):
            return super().get_test_dataloader(test_dataset)
        return self.__evaluation(test_dataset, "test", persistent_workers=False)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the loader for the rest of an epoch. Ours has loaded its state, so it skips nothing."""
        if self.__training is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Fetch the batches of one global step."""
        if self.__training is not None:
            self.__state_before_step = self.state.global_step, self.__training.state_dict()
        return super().get_batch_samples(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate or predict, counting each sample once."""
        loop = functools.partial(super().evaluation_loop, dataloader, *args, **kwargs)
        if not isinstance(dataloader, EvaluationLoader):
            return loop()
        settings, averaged = self.args, self.args.average_tokens_across_devices
        self.gather_function = functools.partial(
            dataloader.gather, loss_rows=settings.eval_batch_size, as_objects=settings.eval_use_gather_object
        )
        # Averaged over the ranks, a loss would count the repeats' tokens, and for a model that does not
        # divide by the tokens it would come out multiplied by the number of ranks.
        if settings.world_size > 1 and self.__parallel_size("tp", "cp", "sp") == 1:
            settings.average_tokens_across_devices = False
        if (score := self.compute_metrics) and dataloader.grouped and not settings.batch_eval_metrics:
            self.compute_metrics = functools.partial(_score_in_order, score, dataloader)
        try:
            output = loop()
            predictions, labels = dataloader.in_order((output.predictions, output.label_ids))
            return output._replace(predictions=predictions, label_ids=labels)
        finally:
            if dataloader.grouped:
                self.compute_metrics = score
            settings.average_tokens_across_devices = averaged
            self.gather_function = functools.partial(
                self.accelerator.gather_for_metrics, use_gather_object=settings.eval_use_gather_object
            )

    def _get_collator_with_removed_columns(self, data_collator: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the collator, which gets only the model's columns unless it knows ours."""
        if not _reads_our_tokens(data_collator):
            return super()._get_collator_with_removed_columns(data_collator, *args, **kwargs)
        if is_of_trl(type(data_collator), _SFT_COLLATOR):
            from streamfmt.integrations._trl_samples import collate_for_sft

            return functools.partial(collate_for_sft, data_collator)
        return data_collator

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        can_resume = all(hasattr(Trainer, hook) for hook in _RESUME_HOOKS)
        if isinstance(self.train_dataset, SampleSequence) and not can_resume:
            fault = (
                "This release of transformers cannot resume a streaming loader. Upgrade it to 5.25 or later."
            )
            if kwargs.get("resume_from_checkpoint"):
                raise StateError(fault)
            warnings.warn(fault, StreamfmtWarning, stacklevel=2)
        # A callback may ask for a training loader of its own, which must not be taken for the run's.
        self.__training, self.__state_before_step, self.__starting = None, None, True
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            if self.__training is not None:
                self.__training.close()

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """Return the epoch and the batch at which training starts: where the loader's state stands."""
        by_step = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        loader = self.__training
        if loader is None or resume_from_checkpoint is None or self.args.ignore_data_skip:
            return by_step
        accumulation = self.args.gradient_accumulation_steps
        return resume(loader, resume_from_checkpoint, by_step, self.state.global_step, accumulation)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        # Written first, so that no finished or uploaded checkpoint lacks it.
        if self.__training is not None and self.args.should_save:
            step = self.state.global_step
            # A checkpoint taken on a signal can fall between fetching a step's batches and training on them.
            state = (
                self.__state_before_step[1]
                if self.__state_before_step and self.__state_before_step[0] == step
                else None
            )
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(state or self.__training.state_dict()))
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def __evaluation(self, dataset: SampleSequence, description: str, **options: Any) -> EvaluationLoader:
        make = functools.partial(self.__loader, dataset, description, **options)
        batch_size = self.__rank_batch(self.args.eval_batch_size)
        return EvaluationLoader(self.accelerator, make, batch_size, self.__processes_per_rank())

    def __loader(self, dataset: SampleSequence, description: str, **overrides: Any) -> StreamingDataLoader:
        args, sharing = self.args, self.__processes_per_rank()
        self.__check_columns(dataset)
        options: dict[str, Any] = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "collate_fn": self._get_collator_with_removed_columns(self.data_collator, description),
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        }
        # Left to find its place itself, the loader also learns which ranks share a node.
        if sharing > 1 or args.world_size == 1 or not torch.distributed.is_initialized():
            options |= {"rank": args.process_index // sharing, "world_size": args.world_size // sharing}
        options |= self.__options | overrides
        if options.get("max_batch_length") is not None:
            del options["batch_size"]
        return StreamingDataLoader(dataset, **options)

    def __processes_per_rank(self) -> int:
        """Return how many consecutive processes work on the same batch."""
        return self.__parallel_size("tp", "cp")

    def __parallel_size(self, *kinds: str) -> int:
        """Return the size of some kinds of model parallelism together. Older releases know fewer."""
        return math.prod(getattr(self, f"get_{kind}_size", lambda: 1)() for kind in kinds)

    def __rank_batch(self, batch_size: int) -> int:
        ranks = self.args.world_size // self.__processes_per_rank() if self.accelerator.split_batches else 1
        if batch_size % ranks:
            raise OptionError(
                f"split_batches cannot share a batch of {batch_size} among {ranks} ranks. "
                f"Give a multiple of {ranks}."
            )
        return batch_size // ranks

    def __check_columns(self, dataset: SampleSequence) -> None:
        """Refuse a dataset of which the model would see nothing, such as a packed view as it comes."""
        mixture = dataset._mixture
        if not self.args.remove_unused_columns or mixture.transformed or mixture.schema.form != "dict":
            return
        if _reads_our_tokens(self.data_collator):
            return
        self._set_signature_columns_if_needed()
        columns = list(mixture.schema.columns)
        if len(dataset) and not set(columns) & set(self._signature_columns or ()) - {POSITIONS, MASK}:
            raise ColumnError(
                f"{type(self.model).__name__}.forward takes no input among the columns {columns}, so "
                "remove_unused_columns would drop them. Give them the model's names with dataset.map(fn), "
                "or set remove_unused_columns=False if the collator reads them. For tokens, give "
                "data_collator=causal_lm_collate."
            )


class StreamingTrainer(StreamingTrainerMixin, Trainer):
    """transformers' Trainer, with streamfmt's order, read-ahead, exact evaluation and instant resume.

    >>> trainer = StreamingTrainer(model, args, train_dataset=sf.StreamingDataset("s3://bucket/train"))
    """


def _score_in_order(score: Callable[[Any], Any], loader: EvaluationLoader, result: EvalPrediction) -> Any:
    fields = ("predictions", "label_ids", "inputs", "losses")
    return score(EvalPrediction(*loader.in_order([getattr(result, name, None) for name in fields])))


def _reads_our_tokens(collator: Any) -> bool:
    """Say if a collator is to get whole samples, since `tokens` and the columns of a packed view suit it."""
    plain = collator.func if isinstance(collator, functools.partial) else collator
    return plain is causal_lm_collate or is_of_trl(type(collator), _SFT_COLLATOR)


def _check_options(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise OptionError(f'loader_options={options!r} is no dict. Give one such as {{"on_error": "skip"}}.')
    for name in options or ():
        if name not in _FREE_OPTIONS:
            raise OptionError(
                f"loader_options cannot set {name!r}.{suggest(name, _FREE_OPTIONS)} It takes "
                f"{', '.join(_FREE_OPTIONS)}; the loader's other options follow from TrainingArguments."
            )
    return dict(options or {})
