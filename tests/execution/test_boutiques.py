import json
import re
from pathlib import Path

from bids_xai.cli.boutiques import build_descriptor
from bids_xai.cli.main import main
from bids_xai.cli.parser import build_parser
from bids_xai.settings import Settings

DESCRIPTOR = build_descriptor(build_parser())
INPUTS = {item["id"]: item for item in DESCRIPTOR["inputs"]}


def build_arguments(item, bound):
    """Return the arguments that Boutiques would generate for `item`, with numbers at `bound`."""
    flag = [item["command-line-flag"]] if item["optional"] else []
    if item["type"] == "Flag":
        return flag
    if item["type"] == "Number":
        return [*flag, str(item.get(bound, item["minimum"]))]
    values = item.get("value-choices", ["all"] if flag == ["--tune-layers"] else ["a", "b"])
    return flag + (values if item.get("list") and item["optional"] else values[-1:])


def test_command_with_all_inputs_sets_all_settings():
    inputs_by_key = {item["value-key"]: item for item in INPUTS.values()}
    program, *keys = DESCRIPTOR["command-line"].split()
    assert program == "bids_xai"
    for bound in ("minimum", "maximum"):
        argv = [
            argument
            for key in keys
            if key not in ("[Help]", "[ToolVersion]")
            for argument in build_arguments(inputs_by_key[key], bound)
        ]
        parsed = vars(build_parser().parse_intermixed_args(argv))
        assert set(parsed) == set(Settings.__dataclass_fields__)
    assert parsed["bids_dir"] == Path("b")
    assert parsed["participant_label"] == ["a", "b"]


def test_inputs_have_required_types_and_reserved_ids():
    assert len(INPUTS) == len(DESCRIPTOR["inputs"])
    assert not set(INPUTS) & {item["id"] for item in DESCRIPTOR["output-files"]}
    assert all(re.fullmatch(r"\w+", name) for name in INPUTS)
    required = [name for name, item in INPUTS.items() if not item["optional"]]
    assert required == ["InputDataset", "OutputLocation", "AnalysisLevel"]
    assert [INPUTS[name]["type"] for name in required] == ["File", "String", "String"]
    assert INPUTS["AnalysisLevel"]["value-choices"] == [
        "subject",
        "dataset",
        "participant",
        "group",
    ]
    assert INPUTS["InputDataset"]["list"]
    flags = [INPUTS[name]["command-line-flag"] for name in ("Help", "ToolVersion")]
    assert flags == ["--help", "--version"]
    assert INPUTS["SubjectLabel"]["command-line-flag"] == "--participant-label"
    assert (INPUTS["Epochs"]["integer"], INPUTS["PatchSize"]["integer"]) == (True, False)


def test_bids_exec_spec_prints_descriptor_as_strict_json(capsys):
    assert main(["--bids-exec-spec"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(
        json.dumps(DESCRIPTOR, allow_nan=False)
    )


def test_descriptor_declares_execution_spec_version():
    assert re.match(r"\d+\.\d+", DESCRIPTOR["custom"]["BIDSAppSpecVersion"])


def test_input_that_accepts_name_and_directory_is_a_string():
    named_inputs = [item for item in INPUTS.values() if "NAME=DIR" in item["description"]]
    assert {item["type"] for item in named_inputs} == {"String"}
