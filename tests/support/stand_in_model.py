"""A tiny chat model, which stands in for one of the Hub if it is saved in a folder of that name."""

from transformers import LlamaConfig, LlamaForCausalLM

from examples.fine_tune import make_tokenizer


def save(folder):
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
