"""Fine-tunes a tiny chat model with TRL, from a JSON Lines file of chats, with a stop and an exact resume.

    python examples/fine_tune.py [FOLDER]

It makes up its own chats, tokenizer and model, so it downloads nothing. It needs TRL and the `chat` extra.
"""

import json
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

import streamfmt as sf
from streamfmt.integrations.transformers import StreamingTrainerMixin

STREAMFMT = shutil.which("streamfmt", path=sysconfig.get_path("scripts")) or "streamfmt"
OPPOSITES = {"hot": "cold", "up": "down", "big": "small", "wet": "dry", "old": "new", "fast": "slow"}
TEMPLATE = (
    "{% for turn in messages %}<start> {{ turn.role }} {{ turn.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)
STEPS, STOP = 30, 20


class StreamingSFTTrainer(StreamingTrainerMixin, SFTTrainer):
    pass


class Preemption(TrainerCallback):
    """Ends the run early, as a cluster might."""

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == STOP


def write_chats(path):
    draws = random.Random(0)
    with path.open("w") as file:
        for _ in range(400):
            messages = []
            for word in draws.sample(sorted(OPPOSITES), draws.randint(1, 3)):
                messages.append({"role": "user", "content": f"the opposite of {word}"})
                messages.append({"role": "assistant", "content": OPPOSITES[word]})
            print(json.dumps({"messages": messages}), file=file)


def make_tokenizer():
    words = ["<unk>", "user", "assistant", "the", "opposite", "of", *OPPOSITES, *OPPOSITES.values()]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<start>", "<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)


def make_trainer(output, tokenizer, dataset, callbacks=None):
    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    args = SFTConfig(
        output,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        learning_rate=0.02,
        save_steps=10,
        logging_steps=10,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
    )
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    return StreamingSFTTrainer(
        model, args, train_dataset=dataset, processing_class=tokenizer, callbacks=callbacks
    )


def main(folder):
    write_chats(folder / "chats.jsonl")
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder / "tokenizer")
    options = ["--tokenize=tokenizer", "--chat", "--mode=overwrite", "--workers=0"]
    subprocess.run([STREAMFMT, "convert", "chats.jsonl", "chats", *options], cwd=folder, check=True)

    chats = sf.StreamingDataset(folder / "chats")
    packed = chats.pack(64, whole=True)
    filled = chats.lengths("tokens").sum() / (64 * len(packed))
    print(f"{len(chats)} chats fill {filled:.0%} of {len(packed)} sequences")

    unbroken = make_trainer(folder / "unbroken", tokenizer, packed)
    unbroken.train()
    make_trainer(folder / "run", tokenizer, packed, [Preemption()]).train()
    resumed = make_trainer(folder / "run", tokenizer, packed)
    resumed.train(resume_from_checkpoint=True)
    same = all(map(torch.equal, unbroken.model.parameters(), resumed.model.parameters()))
    print(f"resumed at step {STOP}; final weights: {'identical' if same else 'different'}")

    question = [{"role": "user", "content": "the opposite of hot"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = resumed.model.generate(**prompt, max_new_tokens=1)[0, -1]
    print(f"the opposite of hot: {tokenizer.decode(answer)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        place = Path(sys.argv[1] if sys.argv[1:] else scratch)
        place.mkdir(parents=True, exist_ok=True)
        main(place)
