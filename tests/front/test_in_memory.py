"""Models in memory: wrappers are looked through, and what is not in the weights is noticed."""

import gc
import pickle

import pytest
import torch
from tiny import random_gpt2, random_model, random_tokens
from torch import nn
from transformers import AutoModelForCausalLM

import headscope as hs

(TOKENS,) = random_tokens([24])


class Trainer(nn.Module):
    """As a LightningModule holds its model."""

    def __init__(self, model):
        super().__init__()
        self.net = model


def compiled_by_block(model):
    model.transformer.h[1] = torch.compile(model.transformer.h[1])
    return model


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, nn.DataParallel, compiled_by_block, lambda x: Trainer(torch.compile(x))],
)
def test_wrappers_are_looked_through(model, wrap):
    loaded = hs.load(wrap(random_gpt2()), device="cpu")
    assert torch.equal(loaded.run(TOKENS).logits, model.run(TOKENS).logits)
    assert "notes" not in loaded.record()


def test_what_a_holder_adds_is_named():
    holder = Trainer(random_gpt2())
    holder.soft_prompt = nn.Parameter(torch.ones(3))
    holder.register_forward_hook(lambda *_: None)
    with pytest.warns(hs.HeadscopeWarning, match="without a hook on the Trainer, soft_prompt"):
        hs.load(holder)
    holder.teacher = random_gpt2()
    with pytest.raises(hs.HeadscopeError, match=r"several, model\.net, model\.teacher"):
        hs.load(holder)
    with pytest.raises(hs.HeadscopeError, match="holds none"):
        hs.load(nn.Linear(1, 1))


def hook(block):
    block.mlp.register_forward_hook(lambda _, x, y: 0.98 * y)


def replace_forward(block):
    block.mlp.forward = lambda x: x


def raising_hook(block):
    block.register_forward_pre_hook(lambda _, x: x[0].view(7, -1))


@pytest.mark.parametrize(
    ("alter", "named"),
    [
        (hook, r"differs.*a hook on transformer\.h\.1\.mlp"),
        (
            lambda block: setattr(block.mlp, "act", nn.ReLU()),
            r"ReLU as transformer\.h\.1\.mlp\.act",
        ),
        (replace_forward, r"a replaced forward on transformer\.h\.1\.mlp"),
        (lambda block: setattr(block.ln_1, "eps", 0.5), "differs.*whatever else was changed"),
        (raising_hook, r"could not be compared.*a hook on transformer\.h\.1\b"),
    ],
)
def test_a_change_outside_the_weights_is_named_and_fails_check(alter, named, tmp_path):
    theirs = random_gpt2()
    alter(theirs.transformer.h[1])
    with pytest.warns(hs.HeadscopeWarning, match=named):
        model = hs.load(theirs, device="cpu")
    checked = hs.read(hs.check(model, TOKENS[:6]).save(tmp_path / "a.json"))
    assert checked.df["quantity"][~checked.df["passed"]].tolist() == ["original"]
    assert "warning: the copy" in repr(checked)


def test_check_still_fails_once_the_object_is_gone():
    theirs = random_gpt2()
    hook(theirs.transformer.h[1])
    with pytest.warns(hs.HeadscopeWarning):
        model = hs.load(theirs, device="cpu")
    del theirs
    gc.collect()
    checked = hs.check(model, TOKENS[:6])
    assert not checked.passed
    assert "no longer exists" in repr(checked)


def test_a_hook_that_the_first_tokens_do_not_meet_is_noted_and_fails_check():
    theirs = random_gpt2()
    late = (torch.arange(128) < 20)[:, None]
    theirs.transformer.h[0].mlp.register_forward_hook(lambda _, x, y: y * late[: y.shape[1]])
    model = hs.load(theirs, device="cpu")
    assert "a hook on transformer.h.0.mlp, which changed nothing" in model.record()["notes"][0]
    assert hs.check(model, TOKENS[:18]).passed
    assert not hs.check(model, TOKENS).passed


def test_a_swapped_module_without_its_weights_is_refused_by_name():
    theirs = random_gpt2()
    theirs.transformer.h[2].mlp = nn.Identity()
    with pytest.raises(hs.HeadscopeError, match=r"Identity as transformer\.h\.2\.mlp"):
        hs.load(theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_alone_is_no_difference_and_hides_no_hook(dtype):
    theirs = random_model("olmo3").to(dtype)
    theirs(torch.tensor([TOKENS]), output_attentions=True)  # which leaves transformers' own hooks
    assert "notes" not in hs.load(theirs, device="cpu").record()
    hook(theirs.model.layers[0])
    with pytest.warns(hs.HeadscopeWarning, match=r"a hook on model\.layers\.0\.mlp"):
        hs.load(theirs, device="cpu")


def test_a_model_pickles_without_the_user_s_object(model):
    again = pickle.loads(pickle.dumps(model))
    assert again.provenance.original is None
    assert torch.equal(again.run(TOKENS).logits, model.run(TOKENS).logits)


def test_a_resized_model_asks_for_its_tokenizer(folder, tokenizer, tmp_path):
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    theirs.resize_token_embeddings(704, mean_resizing=False)
    with pytest.warns(hs.HeadscopeWarning, match="704 tokens.*had 700.*tokenizer="):
        hs.load(theirs)
    hs.load(theirs, tokenizer=tokenizer)
    for part in (theirs, tokenizer):  # now that is a padded embedding, as Pythia has
        part.save_pretrained(tmp_path)
    assert hs.load(AutoModelForCausalLM.from_pretrained(tmp_path)).tokenizer.n_known == 700
