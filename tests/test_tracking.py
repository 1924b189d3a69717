"""`--track` and `sd3-benchmark report`, with the real wandb client offline."""

import json
import re
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from helpers import ROOT, TINY, benchmark, command, execute, flags, load, scalars, train

SETTINGS = {"env_id": "MoveCar-v0", "eval_frequency": 100}


def read_wandb(file):
    """The records in a .wandb file: LevelDB's log format, in blocks of 32 KiB after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, payload = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(payload)
            payload = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """A run that fails for want of a login, then trains, then is extended; and what each start sent to wandb."""
    folder = tmp_path_factory.mktemp("tracked")
    home = {"HOME": str(folder), "NETRC": str(folder / "netrc"), "WANDB_API_KEY": ""}
    with chdir(folder):
        arguments = command("sd2", *flags(**TINY, **SETTINGS, run_dir="run", track=True), "--total-timesteps")
        refusal = *execute([*arguments, "200"], WANDB_MODE="online", **home), Path("run").exists()
        for steps in ("200", "300"):
            output, code = execute([*arguments, steps], **home)
            assert code == 0, output
    starts = [list(read_wandb(file)) for file in sorted(folder.glob("wandb/offline-*/*.wandb"))]
    runs = [next(record.run for record in records if record.HasField("run")) for records in starts]
    histories = [[values(r.history.item) for r in records if r.HasField("history")] for records in starts]
    return {"folder": folder, "refusal": refusal, "runs": runs, "history": histories[0] + histories[1]}


@pytest.mark.xdist_group("wandb")
class TestTracked:
    def test_without_a_login_it_fails_at_once(self, tracked):
        output, code, folder_made = tracked["refusal"]
        assert code == 1 and "wandb login" in output and "Traceback" not in output and not folder_made

    def test_a_resumed_run_keeps_its_id_and_sends_its_config_and_script(self, tracked):
        config = json.loads((tracked["folder"] / "run/config.json").read_text())
        assert [(run.run_id, run.project) for run in tracked["runs"]] == [(config["run_id"], "sd3-rl")] * 2
        assert values(tracked["runs"][1].config.update).items() >= config.items()
        copy = next(tracked["folder"].glob("wandb/offline-*/files/sd2_continuous.py"))
        assert copy.read_bytes() == (ROOT / "sd2_continuous.py").read_bytes()

    def test_every_scalar_arrives_once_on_the_global_step_axis(self, tracked):
        for tag, points in scalars(tracked["folder"] / "run").items():
            sent = [(row["global_step"], row[tag]) for row in tracked["history"] if tag in row]
            assert sent == [pytest.approx(point) for point in points], tag

    def test_tracking_changes_no_weight(self, tracked):
        weights = load(train("sd2", total_timesteps=300, **SETTINGS) / "model.pt")
        torch.testing.assert_close(load(tracked["folder"] / "run/model.pt"), weights, rtol=0, atol=0)

    def test_every_key_of_the_report_is_logged(self, tracked):
        env_ids = ["MoveCar-v0", "it's:a/b-v0"]
        benchmark("report", "--dry-run", "--env-ids", *env_ids)
        spec = json.loads(Path("report.json").read_text())["spec"]
        grids = [block["metadata"] for block in spec["blocks"] if block["type"] == "panel-grid"]
        logged, config = set().union(*tracked["history"]), values(tracked["runs"][0].config.update)
        for grid, env_id in zip(grids, env_ids, strict=True):
            panels = [panel["config"] for panel in grid["panelBankSectionConfig"]["panels"]]
            keys = {key for panel in panels for key in [panel["xAxis"], *panel["metrics"]]}
            assert len(keys) == 5 and keys <= logged
            (runs,) = grid["runSets"]
            grouping = [(key["section"], key["name"]) for key in runs["grouping"]]
            assert grouping[0] == ("config", "algorithm.value")
            assert set(grouping) <= {("config", f"{key}.value") for key in config}
            assert re.search(f'"config".*"env_id.*"{env_id}"', json.dumps(runs["filters"]))
            assert "env_id" in config


def test_publishing_prints_the_reports_address(capsys):
    with patch("wandb_workspaces.reports.v2.Report.save", autospec=True) as save:
        save.return_value.url = "https://wandb.example/report"
        benchmark("report", "--wandb-entity", "lab", "--wandb-project-name", "paper")
    assert (save.call_args.args[0].entity, save.call_args.args[0].project) == ("lab", "paper")
    assert capsys.readouterr().out == "https://wandb.example/report\n"
