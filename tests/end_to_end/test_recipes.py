import pytest
from support import metrics, records, run


@pytest.mark.extended
def test_quickstart_trains_then_evaluates_and_decodes_with_no_other_flag():
    run("--mode=train", "--model=lm.Quickstart")
    run("--mode=eval", "--model=lm.Quickstart")
    assert "The function " in run("--mode=decode_once", "--model=lm.Quickstart")
    last = metrics("runs/lm.Quickstart", "eval_test_validation")[-1]
    assert last["loss"] < 2
    assert all(row["text"] for row in records("runs/lm.Quickstart", "decoder", last["step"]))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "target"),
    [pytest.param("lm.CharGPT", 1.92, marks=pytest.mark.long), ("lm.CharSpeedrun", 1.88)],
)
def test_a_character_model_reaches_nanogpts_loss(data_dir, model, target):
    files = [
        f"--fdl.{knob}_files={data_dir}/shakespeare_{name}.txt"
        for knob, name in [("train", "train"), ("eval", "val")]
    ]
    run(f"--model={model}", "--eval_on_test", "--fdl.eval_interval_steps=2000", *files)
    [row] = metrics(f"runs/{model}", "eval_test_validation")
    assert row["weight"] == 111_539
    assert row["loss"] <= target
