import pytest
import torch
from transformers import GPT2Model

from cityahead.errors import CityaheadError
from cityahead.operators.city import DEMO_START
from cityahead.operators.flow.simulation import flows
from cityahead.operators.messages import format_rfc3339
from cityahead.training.flow.gpt2 import PaperSTLLM
from cityahead.training.flow.network import Config
from cityahead.training.timeseries.layers import HIDDEN
from tests.driver import assert_close, cli, load_model, run_operator, write_recording
from tests.services.triton import Triton
from tests.timeseries.support import check_ablation

GPT2 = "openai-community/gpt2"


def build_network(blocks, unfrozen):
    config = Config(
        stations=9, channels=1, targets=[0], window=12, horizon=12, slots=48, blocks=blocks, without=[]
    )
    return PaperSTLLM(config, unfrozen, torch.zeros(1), torch.ones(1))


@pytest.mark.parametrize("unfrozen", [0, 1, 2])
def test_exactly_the_papers_parameters_train(unfrozen):
    with torch.device("meta"):
        parameters = dict(build_network(6, unfrozen).named_parameters())
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    layers = [f"h.{n}.mlp.{part}" for n in range(6) for part in ("c_fc", "c_proj")]
    layers += [f"h.{n}.attn.{part}" for n in range(6 - unfrozen) for part in ("c_attn", "c_proj")]
    assert frozen == {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}


def test_our_blocks_match_those_of_transformers():
    network, reference = build_network(6, 1), GPT2Model.from_pretrained(GPT2, n_layer=6).eval()
    network.load_pretrained(GPT2)
    tokens = 0.1 * torch.randn(2, 9, 768, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        hidden = tokens + network.wpe(torch.arange(9))
        for block in network.h:
            hidden, _ = block(hidden, torch.full((9, 9), HIDDEN).triu(1))
        expected = reference(inputs_embeds=tokens).last_hidden_state
        torch.testing.assert_close(network.ln_f(hidden), expected, atol=2e-3, rtol=2e-3)


def test_directory_without_weights_is_rejected(tmp_path):
    with pytest.raises(CityaheadError, match="cannot read GPT-2's weights"):
        build_network(1, 1).load_pretrained(str(tmp_path))


def test_the_paper_preset_trains_explains_and_is_served_by_triton(city, tmp_path):
    events, repo = flows(DEMO_START, days=2, stations=8), tmp_path / "repo"
    settings = ("--set", "preset=paper", "--set", "blocks=1", "--set", "updates=4")
    cli("train", "flow", write_recording(events, tmp_path / "flows.parquet"), "--repo", repo, *settings)
    model, start_ms = load_model("flow", repo), int(events["time"][-1])
    assert check_ablation(model, events, start_ms) == {"recent", "earlier", "station", "network"}
    expected = run_operator(model, [events], prediction_start_ms=start_ms).predictions
    (tmp_path / "triton").mkdir()
    with Triton(tmp_path / "triton", repo) as triton:
        city.publish("flow", events)
        city.start_worker(
            "flow", "--triton", triton.address, "--from", format_rfc3339([start_ms])[0], repo=repo, grace_ms=0
        )
        actual = city.read_predictions("flow", at_least=len(expected))
    assert_close(sorted(actual, key=lambda p: p["entity"]), expected, tolerance=0.011)
