"""Script the replies of a tiny model, through the real decoding loop."""

from polycone.engine.sampler import Sampler


def script_replies(model, monkeypatch, get_reply):
    """Patch the sampler so that `model` replies with `get_reply(rendered_prompt)`, followed by EOS."""
    tokenizer = model.tokenizer

    def get_next_token(request):
        reply_ids = tokenizer.encode(get_reply(tokenizer.decode(request.prompt)), add_special_tokens=False)
        return [*reply_ids, tokenizer.eos_token_id][min(len(reply_ids), len(request.tokens))]

    monkeypatch.setattr(Sampler, "sample_tokens", lambda _self, requests, _logits: list(map(get_next_token, requests)))


def add_special_tokens(model, *tokens):
    """Add `tokens` to the tokenizer of `model` as special tokens, and resize its embeddings."""
    model.tokenizer.add_special_tokens({"extra_special_tokens": list(tokens)})
    model.network.resize_token_embeddings(len(model.tokenizer), mean_resizing=False)
