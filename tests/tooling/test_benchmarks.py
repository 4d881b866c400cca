"""The benchmark commands run, record what they say, and refuse wrong results. Nothing is timed."""

import json

import pytest
import torch

import torchroi
from benchmarks import gpu_check, growth, models, publish, random_cases, report, suite, sweep
from benchmarks.__main__ import main as benchmark
from benchmarks.agreement import Disagreement, require_agreement
from benchmarks.cases import FORWARD, Case, Contest, compare

ONE_ROW = ["--only", "^nms 1,000 boxes", "--seconds", "0"]


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(tmp_path):
    def run_command(main, *argv):
        path = tmp_path / "results.json"
        status = main([*argv, "--json", str(path)])
        return status, json.loads(path.read_text(encoding="utf-8"))

    return run_command


@pytest.fixture
def wrong_nms(monkeypatch):
    right = torchroi.nms

    def nms(*args):
        return right(*args).flip(0)

    monkeypatch.setattr(torchroi, "nms", nms)


def test_benchmark_records_the_machine_the_times_and_the_verdict(run):
    pytest.importorskip("onnxruntime")
    status, results = run(benchmark, *ONE_ROW, "--peers", "torchvision", "onnxruntime")

    assert status == 0
    assert results["environment"]["instruction_set"] == torch.backends.cpu.get_cpu_capability()
    assert torch.__version__.startswith(results["environment"]["versions"]["torch"])
    (row,) = results["rows"]
    assert row["checked"]
    assert row["speedups"] == {
        name: row["rivals"][name]["median"] / row["ours"]["median"]
        for name in ("torchvision", "onnxruntime")
    }
    (target,) = row["targets"]
    assert target["speedup"] == min(row["speedups"].values())
    assert target["met"] == (target["speedup"] >= target["least"])
    assert {"floor", "peak_extra_bytes"} <= row.keys()


def test_without_peers_a_row_is_unchecked_and_meets_no_target(run):
    _, results = run(benchmark, *ONE_ROW, "--peers", "none")

    (row,) = results["rows"]
    assert not row["checked"]
    assert [target["met"] for target in row["targets"]] == [None]


def test_benchmark_refuses_a_wrong_result(run, wrong_nms):
    status, results = run(benchmark, *ONE_ROW, "--peers", "torchvision")

    (row,) = results["rows"]
    assert status == 1
    assert row["ours"] is None
    assert "values differ" in row["disagreements"]["torchvision"]


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0, float("nan")], [1.0], [[1.0, 2.0]]])
def test_agreement_rejects_wrong_values_and_shapes(wrong):
    with pytest.raises(Disagreement):
        require_agreement(torch.tensor(wrong), torch.tensor([1.0, 2.0]))


@pytest.mark.parametrize("op", suite.PLANS)
def test_workload_agrees_with_torchvision(op):
    case = suite.PLANS[op].small
    if op == "soft_nms":  # its rival is a loop with no backward
        case = Case(case.builder, case.settings, FORWARD)

    comparison = compare(Contest(case), {"torchvision", "torchroi"}, seconds=0)

    assert comparison.disagreements == {}
    assert "torchvision" in comparison.rivals


@pytest.mark.parametrize("table", [suite.cpu_rows, suite.gpu_rows])
def test_row_names_are_distinct(table):
    names = [row.name for row in table()]
    assert len(set(names)) == len(names)


def test_report_labels_a_rehearsal(run, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    run(benchmark, *ONE_ROW, "--rehearse", "--peers", "torchvision")
    capsys.readouterr()

    report.main([str(tmp_path / "results.json"), "--chart", str(tmp_path / "chart.svg")])

    for text in (capsys.readouterr().out, (tmp_path / "chart.svg").read_text(encoding="utf-8")):
        assert "not GPU results" in text
        assert "nms 1,000 boxes" in text


def _first_small_cases(op, how_many):
    drawn = (random_cases.draw(number, seed=0) for number in range(1000))
    small = [
        one
        for one in drawn
        if one.op == op
        and one.case.form == "function"
        and one.case.settings["count"] < 500
        and one.case.settings["arrangement"] == "disjoint"
    ]
    return small[:how_many]


def test_sweep_reruns_cases_by_number_and_lists_the_worst_first(run):
    cases = _first_small_cases("nms", 2)

    status, results = run(sweep.main, "--seconds", "0", "--case", *(str(c.number) for c in cases))

    assert status == 0
    assert {record["case"] for record in results["ratios"]} == set(map(str, cases))
    first, second = results["ratios"]
    assert first["speedup"] <= second["speedup"]


def test_the_sweep_draws_every_op():
    assert {random_cases.draw(number, seed=0).op for number in range(540)} == set(suite.PLANS)


def test_sweep_refuses_a_wrong_result(run, wrong_nms):
    (case,) = _first_small_cases("nms", 1)

    status, results = run(sweep.main, "--case", str(case.number))

    assert status == 1
    assert [record["number"] for record in results["refused"]] == [case.number]


def test_growth_sees_a_leak_and_a_large_temporary(run, monkeypatch):
    right, leaked = torchroi.nms, []

    def nms(boxes, *args):
        leaked.append(torch.ones(1 << 16))
        if len(boxes) > 1000:
            torch.ones(1 << 24)
        return right(boxes, *args)

    monkeypatch.setattr(torchroi, "nms", nms)

    _, results = run(growth.main, "--only", "^nms($| 1,000)", "--calls", "20", "--seconds", "0")

    assert "peak" in results["growth"]["nms 1,000 boxes"]["missed"]
    assert results["leaks"]["nms"]["missed"] == ["leak"]


def test_the_results_page_is_the_generated_one():
    page = publish.PAGE.read_text(encoding="utf-8")
    assert page == publish.generated_page(), "run: python -m benchmarks.publish"


def test_the_results_page_takes_each_commands_run(tmp_path):
    (case,) = _first_small_cases("nms", 1)
    sweep.main(["--case", str(case.number), "--json", str(tmp_path / "cpu-sweep.json")])
    growth.main([*ONE_ROW, "--json", str(tmp_path / "cpu-growth.json")])

    page = publish.generated_page(tmp_path)

    assert "| nms | 1 | " in page
    assert "| nms 1,000 boxes | " in page
    assert "<!-- gpu -->\n\nNo run is recorded.\n\n<!-- /gpu -->" in page


@pytest.mark.slow
def test_models_finds_the_ops_before_and_after_accelerate(run):
    _, results = run(models.main, "--only", "mobilenet", "--size", "160", "160", "--seconds", "0")

    assert [row["work"] for row in results["rows"]] == ["training step", "inference"]
    for row in results["rows"]:
        assert 0 < row["before"]["share"] < 1
        assert 0 < row["after"]["share"] < 1


def test_sanitizer_stages_fail_on_errors_and_bypass_the_caching_allocator(tmp_path):
    command, variables = gpu_check.stage_command("racecheck", rehearse=False, output=tmp_path)

    assert command[:5] == ["compute-sanitizer", "--tool", "racecheck", "--error-exitcode", "1"]
    assert variables == {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


@pytest.mark.slow
def test_gpu_check_rehearses_the_sanitized_program(tmp_path, capsys):
    status = gpu_check.main(["memcheck", "--rehearse", "--output", str(tmp_path)])

    assert status == 0
    assert "REHEARSAL" in capsys.readouterr().out
    assert "layout=channels_last" in (tmp_path / "memcheck.log").read_text()
