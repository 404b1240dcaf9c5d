"""Tokenises Python's library and its reference manual, packs and mixes them, and trains a tiny model.

pip install ".[tokenizers]"
torchrun --nproc-per-node 2 examples/language_model.py /tmp/run
"""

import argparse
import functools
import sysconfig
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
from tokenizers import ByteLevelBPETokenizer
from torch import nn

import streamfmt as sf

VOCABULARY, SEQ_LEN, BATCH_SIZE, WIDTH, HEADS = 1024, 64, 8, 64, 2


def read_corpora():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[::3]
    return {"code": [file.read_text("utf-8") for file in files], "prose": list(topics.values())}


def write_corpora(folder, corpora):
    """Store each document's tokens once. The sequence length is chosen only when they are read."""
    tokenizer = ByteLevelBPETokenizer()
    texts = [text[:4000] for documents in corpora.values() for text in documents]
    tokenizer.train_from_iterator(texts, VOCABULARY, special_tokens=["<end>"], show_progress=False)
    for name, documents in corpora.items():
        encode = functools.partial(tokenise, tokenizer)
        sf.optimize(encode, documents, folder / name, mode="overwrite", num_workers=0)


def tokenise(tokenizer, text):
    return {"tokens": np.array(tokenizer.encode(text + "<end>").ids, np.uint16)}


class LanguageModel(nn.Module):
    def __init__(self, seq_len=SEQ_LEN):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(seq_len, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, position_ids):
        """Return the mean loss of predicting each token from those before it in its own document."""
        document = (position_ids == 0).cumsum(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()  # [batch, query, key]
        hidden = self.tokens(tokens) + self.positions(position_ids)
        logits = self.head(self.layer(hidden, ~visible.repeat_interleave(HEADS, 0)))
        continued = position_ids[:, 1:] > 0
        return nn.functional.cross_entropy(logits[:, :-1][continued], tokens[:, 1:][continued])


def main(folder, steps):
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        write_corpora(folder, read_corpora())
    dist.barrier()

    total = steps * BATCH_SIZE * dist.get_world_size()
    mix = sf.CombinedStreamingDataset(
        {name: sf.StreamingDataset(folder / name).pack(SEQ_LEN) for name in ("code", "prose")},
        # Mostly code at first, and mostly prose from halfway on.
        weights={0: {"code": 0.75, "prose": 0.25}, total // 2: {"code": 0.25, "prose": 0.75}},
        epoch_size=total,
        source_key="source",
    )
    loader = sf.StreamingDataLoader(mix, BATCH_SIZE, shuffle=True, num_workers=1)

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(LanguageModel())
    optimizer, seen = torch.optim.AdamW(model.parameters(), lr=5e-3), Counter()
    for step, batch in enumerate(loader, 1):
        loss = model(batch["tokens"], batch["position_ids"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen.update(batch["source"])
        if dist.get_rank() == 0 and (step == 1 or step % max(1, steps // 10) == 0):
            print(f"step {step:4}: loss {loss.item():.2f}, rank 0 has seen {dict(sorted(seen.items()))}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the two datasets are written")
    parser.add_argument("--steps", type=int, default=300)
    main(**vars(parser.parse_args()))
