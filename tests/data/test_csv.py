"""CSV dialects parse to the same episodes, and malformed files raise an error that names the cause."""

import numpy as np
import pytest

import deftly
from deftly.data.keys import list_default_observations
from deftly.errors import InputError

REFERENCE_CSV = "time,state_0,state_1,action_x (µm),task\n0,1.5,-2,0.25,push\n0.1,1250.5,3,0.001,push\n0.2,2,4,1,push\n"


def open_csv_files(directory, *contents):
    for index, content in enumerate(contents):
        (directory / f"episode {5 * index + 2}.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
    return deftly.open_dataset(directory)


VARIANTS = {
    "reference": REFERENCE_CSV,
    "windows": REFERENCE_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": REFERENCE_CSV.replace("\n", "\r"),
    "cp1252": REFERENCE_CSV.encode("cp1252"),
    "unicode text": REFERENCE_CSV.replace(",", "\t").encode("utf-16"),
    "european": REFERENCE_CSV.replace(",", ";").replace(".", ","),
    "separator line": "sep=;\n" + REFERENCE_CSV.replace(",", ";"),
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in REFERENCE_CSV.splitlines()),
    "title and blanks": "Trial of 3 May,,,,\n\n" + REFERENCE_CSV.replace("\n0.1", "\n,,,,\n0.1") + ",,,,\n\n",
    "numpy's header and comments": "# arm 2\n# " + REFERENCE_CSV.replace("\n0.2", "\n# a pause\n0.2"),
    "empty trailing columns": REFERENCE_CSV.replace("\n", ",,\n"),
    "spaces and capitals": REFERENCE_CSV.replace("state", "State").replace(",", " , "),
    "index column": "".join(
        f"{index},{line}\n" for index, line in zip(["", 0, 1, 2], REFERENCE_CSV.splitlines(), strict=True)
    ),
    "reordered": "".join(",".join(line.split(",")[::-1]) + "\n" for line in REFERENCE_CSV.splitlines()),
    "no-break spaces": REFERENCE_CSV.replace(",", ",\xa0"),
    "scientific": REFERENCE_CSV.replace("0.001", "1.00E-03").replace("-2", "−2"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_dialects_parse_to_the_same_episode(tmp_path, name):
    data = open_csv_files(tmp_path, VARIANTS[name], REFERENCE_CSV)
    for episode in data:
        assert episode["state"].tolist() == [[1.5, -2], [1250.5, 3], [2, 4]]
        assert episode["action"].tolist() == [[0.25], [0.001], [1]]
        assert episode.task == "push"
    assert (len(data), data.rate, data.action_dims()) == (2, 10, [deftly.ActionDim("x", "µm")])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (REFERENCE_CSV.replace("1250.5", '"1,250.5"'), "line 3, column 'state_0'.*decimals or thousands"),
        ("state;action\n1,250;2\n3;4\n", "line 2, column 'state'.*decimals or thousands"),
        (REFERENCE_CSV.replace("1250.5", "#DIV/0!"), "line 3, column 'state_0': '#DIV/0!' is not a number"),
        (REFERENCE_CSV + "Total,1254,5,1.251,\n", "line 5, column 'time': 'Total'"),
        (REFERENCE_CSV.replace("\n0,", "\n#REF!,"), "line 2, column 'time': '#REF!'"),
        (REFERENCE_CSV.replace("0,1.5,-2", "-,-,-"), "line 2, column 'time': '-'"),
        (REFERENCE_CSV + "0.3,2", "line 5: 2 values under 5 headings"),
        (REFERENCE_CSV.partition("\n")[2], "no header"),
        (REFERENCE_CSV.replace("action", "command"), "no action columns"),
        (REFERENCE_CSV.replace("state_1", "state_0"), "two columns named"),
    ],
)
def test_ambiguous_or_malformed_file_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        open_csv_files(tmp_path, content)


def test_files_are_sorted_naturally_and_empty_files_are_reported(tmp_path):
    (tmp_path / "._episode 2.csv").write_bytes(b"\0\5\26\7")
    data = open_csv_files(
        tmp_path, REFERENCE_CSV, REFERENCE_CSV.partition("\n")[0], REFERENCE_CSV.replace("1250.5", "")
    )
    assert data.labels == ["episode 2.csv", "episode 12.csv"]
    assert "episode 7.csv has no frames" in data.problems[0].message
    assert np.isnan(data[1]["state"][1, 0])
    with pytest.raises(InputError, match="differ in the numeric columns: state 1, state 2"):
        open_csv_files(tmp_path, REFERENCE_CSV, REFERENCE_CSV.replace("state_1", "state_2"))


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("episode_index", "0 0 1 1 1"),
        ("Episode", "7 7 3 3 3"),
        ("demo id", "a a b b b"),
        ("trial", "1 - 2b - -"),
        ("time", "0 0.1 0 0.1 0.2"),
        ("frame_index", "1 2 1 2 3"),
        ("done", "0 1 0 1 1"),
    ],
)
def test_one_file_is_split_into_episodes(tmp_path, heading, cells):
    rows = [f"{cell.strip('-')},{index},{index},{index}" for index, cell in enumerate(cells.split())]
    data = open_csv_files(tmp_path, "\n".join([f"{heading},x,y,action", *rows]))
    assert [episode["action"].ravel().tolist() for episode in data] == [[0, 1], [2, 3, 4]]
    assert (list_default_observations(data), data.problems) == (["x", "y"], [])


def test_interleaved_episodes_are_rejected(tmp_path):
    with pytest.raises(InputError, match="line 4, column 'episode': episode '0' continues"):
        open_csv_files(tmp_path, "episode,state,action\n0,1,1\n1,2,2\n0,3,3\n")


def test_per_row_tasks_are_preserved(tmp_path):
    data = open_csv_files(tmp_path, "episode,task,state,action\na,open,1,1\na,,2,2\na,pick,3,3\nb,close,4,4\n")
    assert [data.read_tasks(0), data.read_tasks(1)] == [["open", "open", "pick"], ["close"]]


def format_times(times, heading="time", decimals=2):
    return "\n".join([f"{heading},x,action", *(f"{time:.{decimals}f},1,2" for time in times)])


@pytest.mark.parametrize("row_count", [45, 600])
@pytest.mark.parametrize("rate", [1.5, 10, 12.5, 15, 30, 60, 80, 90, 100, 120, 200])
def test_rate_is_estimated_from_rounded_timestamps(tmp_path, rate, row_count):
    data = open_csv_files(tmp_path, format_times(np.arange(row_count) / rate))
    assert data.rate == rate
    assert "dropped_frames" not in [problem.kind for problem in deftly.inspect(data, report=False).problems]


@pytest.mark.parametrize("rate", [10, 30, 100])
def test_gaps_do_not_change_the_rate(tmp_path, rate):
    steps = np.delete(np.arange(600), [7, 50, 58, 290, *range(400, 480)])
    assert open_csv_files(tmp_path, format_times(steps / rate)).rate == rate


@pytest.mark.parametrize(
    ("heading", "scale"),
    [("%time", 1e9), ("timestamp_ns", 1e9), ("Time (us)", 1e6), ("time_ms", 1e3), ("timestamp", 1e3), ("sim_time", 1)],
)
def test_time_columns_set_the_rate_and_are_not_observed(tmp_path, heading, scale):
    data = open_csv_files(tmp_path, format_times((1.7e9 + np.arange(90) / 20) * scale, heading))
    assert (data.rate, list_default_observations(data)) == (20, ["x"])


def test_index_and_secondary_time_columns_are_not_observed(tmp_path):
    header = "Unnamed: 0,%time,field.header.seq,field.header.stamp,x,action"
    data = open_csv_files(tmp_path, "\n".join([header, *(f"{i},{i * 10**8},{i},{i * 10**8},1,2" for i in range(5))]))
    assert (data.rate, list_default_observations(data)) == (10, ["x"])


def test_unknown_time_units_and_unequal_rates_are_rejected(tmp_path):
    with pytest.raises(InputError, match="unit 'days'"):
        open_csv_files(tmp_path, format_times(np.arange(5), "time (days)"))
    with pytest.raises(InputError, match="Resample the episodes"):
        open_csv_files(tmp_path, format_times(np.arange(50) / 10), format_times(np.arange(50) / 25))


def test_numeric_task_column_is_a_feature(tmp_path):
    data = open_csv_files(tmp_path, "task,state,action\n3,1,1\n3,2,2\n")
    assert (data[0]["task"].tolist(), data[0].task) == ([3, 3], None)
