"""Pruned models as checkpoints."""

import json
import subprocess
import sys

import oracle
import pytest
import torch
from safetensors.torch import load_file
from tiny import FAMILIES, MORE_FAMILIES, random_model, random_tokens
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import headscope as hs

pytestmark = pytest.mark.filterwarnings("ignore:only .* too few")
DATA, TOKENS = random_tokens([24] * 8), random_tokens([12], seed=5)[0]
every_family = pytest.mark.parametrize("kind", ["gpt2", *FAMILIES, "olmo2", "olmo3"])


def prune(model, heads=None, **options):
    """By default all of layer 0, and one head of each other layer, which leaves uneven groups."""
    heads = heads or [*model.select(0), "1.1", "2.2"]
    return hs.prune(model, DATA, heads=heads, remove="100%", controls=0, step=99, **options)


@pytest.fixture(scope="module")
def small(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    with pytest.warns(hs.HeadscopeWarning):
        return prune(model, save=folder), folder


@pytest.mark.parametrize(
    ("kind", "dense"),
    [(kind, False) for kind in ["gpt2", *FAMILIES, *MORE_FAMILIES]]
    + [(kind, True) for kind in ["gpt2", *FAMILIES, "olmo3", "phi3"]],
)
def test_transformers_loads_it_and_generates_with_a_cache(kind, dense, tmp_path):
    original = random_model(kind)
    result = prune(hs.load(original, device="cpu"), save=tmp_path, dense=dense)
    expected, again = result.model.run(TOKENS).logits, hs.load(tmp_path, device="cpu")
    assert again.heads == result.kept
    assert_close(again.run(TOKENS).logits, expected, atol=1e-5, rtol=0)
    assert hs.check(again, DATA[:1]).passed
    for kernel in ["eager"] if kind in ("gemma2", "gpt_neo") else ["eager", "sdpa"]:
        options = {"trust_remote_code": not dense, "attn_implementation": kernel}
        theirs, notes = AutoModelForCausalLM.from_pretrained(
            tmp_path, output_loading_info=True, **options
        )
        assert not any(notes.values())
        with torch.no_grad():
            assert_close(theirs(torch.tensor([TOKENS])).logits[0], expected, atol=1e-4, rtol=0)
        batch = torch.tensor([TOKENS, [0] * 4 + TOKENS[4:]])
        mask = torch.tensor([[1] * 12, [0] * 4 + [1] * 8])
        settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        made = theirs.generate(batch, attention_mask=mask, pad_token_id=0, **settings)
        for row, start in enumerate([0, 4]):
            ours = result.model.run(made.sequences[row, start:-1]).logits[-len(made.logits) :]
            assert_close(torch.stack(made.logits)[:, row], ours, atol=2e-4, rtol=0)
    stored = sum(x.numel() for x in load_file(tmp_path / "model.safetensors").values())
    if not dense:
        assert stored == theirs.num_parameters() == result.df["parameters"].iloc[-1]
        assert stored < original.num_parameters()
    assert hs.load(theirs, device="cpu").heads == result.kept


@every_family
def test_without_repair_it_equals_hooks_on_the_original(kind):
    theirs = random_model(kind)
    result = prune(hs.load(theirs, device="cpu"), repair="none")
    expected = oracle.log_probs(theirs, TOKENS, {(h.layer, h.head): 0 for h in result.removed})
    assert_close(result.model.run(TOKENS).log_probs, expected.float(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_it_loads_where_headscope_cannot_be_imported(small):
    script = (
        "import sys; sys.modules['headscope'] = None; import transformers as t;"
        "model = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True);"
        "ids = t.AutoTokenizer.from_pretrained(sys.argv[1])('a b c', return_tensors='pt');"
        "print(model(ids.input_ids).logits[0, -1, :5].tolist())"
    )
    done = subprocess.run([sys.executable, "-c", script, small[1]], capture_output=True, text=True)
    expected = small[0].model.run("a b c", no_bos=True).logits[-1, :5]
    assert json.loads(done.stdout or "null") == pytest.approx(expected, abs=1e-4), done.stderr


def test_every_command_keeps_the_original_numbers(small, cli):
    result, folder = small
    for command in (
        ["ablate", "--tokens", 128],
        ["ablate", "--estimate"],
        ["detect", "--n", 2],
        ["patch", "--n", 2, "--site", "k"],
        ["patch", "--n", 2, "--to", "logits"],
        ["attribute", "--n", 2],
        ["circuits"],
    ):
        code, out, err = cli(command[0], folder, *command[1:], "--json")
        assert code == 0, err
        rows = [row for row in json.loads(out)["rows"] if row["head"] is not None]
        assert [f"{row['layer']}.{row['head']}" for row in rows] == result.kept
    assert "refitted" in cli("circuits", folder, "--into", "2.0:k")[1]
    assert "was pruned" in cli("ablate", folder, "--heads", "1.1")[2]
    assert "was pruned" in cli("ablate", folder, "--layer", "0")[2]


def test_it_can_be_pruned_again_down_to_nothing(small, tmp_path):
    first = hs.load(small[1], device="cpu")
    second = hs.prune(first, DATA, remove=2, repair="mean", save=tmp_path / "b")
    again = hs.load(tmp_path / "b", device="cpu")
    assert again.heads == [head for head in small[0].kept if head not in second.removed]
    assert torch.equal(again.weights(0).b_O, first.weights(0).b_O)
    assert [step["removed"] for step in again.record()["pruning"]] == [6, 2]
    empty = hs.prune(again, DATA, remove="100%").model.save(tmp_path / "c")
    assert hs.load(empty, device="cpu").run(TOKENS).logits.isfinite().all()


def test_a_half_precision_checkpoint_does_not_grow(tmp_path):
    random_model("llama").bfloat16().save_pretrained(tmp_path / "a")
    result = prune(hs.load(tmp_path / "a", device="cpu"), save=tmp_path / "b")
    before, after = ((tmp_path / name / "model.safetensors").stat().st_size for name in "ab")
    assert after < before
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "b", trust_remote_code=True)
    with torch.no_grad():
        logits = theirs(torch.tensor([TOKENS])).logits[0]
    assert_close(logits, result.model.run(TOKENS).logits, atol=1e-4, rtol=0)


def test_a_folder_is_replaced_only_by_force_and_keeps_other_files(small, tmp_path, cli):
    mine = ["notes.txt", "model.safetensors.bak", "model_tuned.safetensors", "pytorch_model.bin.1"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    (tmp_path / "pytorch_model.bin").write_text("stale")
    code, _, err = cli("prune", "./no-model", "--remove", 1, "--save", tmp_path)
    assert code == 2
    assert "--force" in err
    small[0].model.save(tmp_path, force=True)
    assert all((tmp_path / name).read_text() == "mine" for name in mine)
    assert not (tmp_path / "pytorch_model.bin").exists()
    assert "6 heads were removed" in (tmp_path / "README.md").read_text()


def test_a_failed_save_leaves_things_as_they_were(small, model, tmp_path, monkeypatch):
    old = small[0].model.save(tmp_path / "old")
    before = {file.name: file.read_bytes() for file in old.iterdir()}

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("headscope.weights.export.card_of", full)
    for name in ("old", "new"):
        with pytest.raises(hs.HeadscopeError, match="No space left"):
            prune(model, "0.0", save=tmp_path / name, force=True, out=tmp_path / "a.json")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.json", "old"]
    assert {file.name: file.read_bytes() for file in old.iterdir()} == before


def test_means_need_a_bias_that_an_ordinary_mistral_lacks(tmp_path):
    with pytest.raises(hs.HeadscopeError, match="no output bias"):
        prune(hs.load(random_model("mistral")), repair="mean", save=tmp_path, dense=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "upgrade headscope"),
        ({"heads": [[], [0, 2, 3]]}, "damaged"),
        ({"heads": [[], [3, 2, 0], [0, 1, 3]]}, "damaged"),
        ({"heads": [[], [0, 2], [0, 1, 3]]}, "has shape"),
        ({"history": [{}]}, "damaged"),
    ],
)
def test_a_damaged_record_is_refused(small, tmp_path, change, message):
    config = small[0].model.save(tmp_path) / "config.json"
    settings = json.loads(config.read_text())
    settings["headscope"] |= change
    config.write_text(json.dumps(settings))
    with pytest.raises(hs.HeadscopeError, match=message):
        hs.load(tmp_path)


def test_its_own_code_is_never_run(small, tmp_path):
    (small[0].model.save(tmp_path) / "modeling_pruned.py").write_text("raise SystemExit")
    assert hs.check(tmp_path, DATA[:1]).passed
