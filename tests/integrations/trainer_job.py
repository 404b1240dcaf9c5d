"""Run by torchrun: transformers' Trainers evaluate, predict, train and resume."""

import sys
from pathlib import Path

import transformers
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

import streamfmt as sf
from streamfmt.integrations.transformers import StreamingTrainer, StreamingTrainerMixin
from tests.integrations import toy
from tests.integrations.toy_trainers import Recorder, arguments, as_text, classifier, language_model

# With 2 batches to a step, an epoch has 7 steps, and the last has one short batch.
STOPS = {"mid-epoch": 10, "first epoch": 3, "epoch end": 7}
# Samples and batch size: a last step that is uneven, even, one sample, absent, and the only one.
SHAPES = [(101, 8), (100, 8), (97, 8), (96, 8), (1, 8), (5, 1)]


class Translator(StreamingTrainerMixin, Seq2SeqTrainer):
    pass


class TensorParallel(StreamingTrainer):
    """Has its 2 ranks work on the same batches."""

    def get_tp_size(self):
        return 2


def count(result):
    return {"count": len(result.label_ids)}


def score_by_group(folder, dataset, grouping):
    def scored_labels(result):
        return {"count": len(result.label_ids), "scored": result.label_ids.tolist()}

    args = arguments(folder, per_device_eval_batch_size=3)
    trainer = StreamingTrainer(classifier(), args, compute_metrics=scored_labels, loader_options=grouping)
    predicted = trainer.predict(dataset)
    return {"logits": predicted.predictions, "labels": predicted.label_ids, **predicted.metrics}


def score(kind, folder, dataset, **options):
    trainer = kind(classifier(), arguments(folder, **options), compute_metrics=count)
    predicted = trainer.predict(dataset)
    return {"logits": predicted.predictions, "labels": predicted.label_ids, **trainer.evaluate(dataset)}


def translate(folder, dataset):
    transformers.set_seed(0)
    config = transformers.T5Config(
        vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0
    )
    args = arguments(folder, Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=4)
    copies = dataset[:21].map(as_text)
    predicted = Translator(transformers.T5ForConditionalGeneration(config), args).predict(copies)
    return {"generated": predicted.predictions, "labels": predicted.label_ids}


def mixture(dataset):
    return sf.CombinedStreamingDataset([dataset[:11], dataset[11:]], [0.25, 0.75], epoch_size=96)


def train(folder, dataset, resume=None, dropout=0.0, **options):
    if not resume:
        options |= {"save_strategy": "steps", "save_steps": 1, "dataloader_num_workers": 2}
    args = arguments(folder, **{"gradient_accumulation_steps": 2} | options)
    model = classifier(seed=bool(resume), dropout=dropout)
    trainer = Recorder(model, args, train_dataset=dataset, eval_dataset=dataset)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    trainer.accelerator.wait_for_everyone()
    return {"weights": toy.weights_of(model), "trained": trainer.trained}


def main(folder):
    dataset = sf.StreamingDataset(folder / "data")
    findings = {
        "stock": score(Trainer, folder, dataset, dataloader_num_workers=2),
        "streaming": score(StreamingTrainer, folder, dataset, dataloader_num_workers=2),
        "drop_last": score(StreamingTrainer, folder, dataset, dataloader_drop_last=True),
        "split": score(StreamingTrainer, folder, dataset, accelerator_config={"split_batches": True}),
        "shared": score(TensorParallel, folder, dataset),
        "translate": translate(folder, dataset),
    }
    for size, batch in SHAPES:
        findings[size, batch] = score(
            StreamingTrainer, folder, dataset[:size], per_device_eval_batch_size=batch
        )
    for name, grouping in toy.GROUPINGS.items():
        findings[name] = score_by_group(folder, sf.StreamingDataset(folder / "grouped"), grouping)
    findings["tokens"] = StreamingTrainer(language_model(), arguments(folder)).evaluate(dataset.map(as_text))
    as_objects = arguments(folder, eval_use_gather_object=True, eval_do_concat_batches=False)
    findings["objects"] = StreamingTrainer(classifier(), as_objects).predict(dataset).label_ids

    stock = Trainer(classifier(), arguments(folder, num_train_epochs=1), train_dataset=dataset)
    findings["stock training"] = {"steps": stock.train().global_step, "weights": toy.weights_of(stock.model)}
    noisy = {"dataset": dataset.map(toy.scramble), "dropout": 0.1, "eval_strategy": "epoch"}
    for stop in (None, *STOPS):
        findings["train", stop] = train(folder / "noisy", resume=STOPS.get(stop), **noisy)
    findings["mixture"] = train(folder / "mixture", mixture(dataset))
    toy.report(folder, findings)
    stock.accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
