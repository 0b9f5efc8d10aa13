"""The command-line options. Only lightweight modules are imported, so that --help is fast."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from bids_xai.cli.option_types import (
    DIRECTORY_OPTION,
    FILE_OPTION,
    FLAG_OPTION,
    LABELS_OPTION,
    LIST_OPTION,
    BoundedNumber,
    define_choices,
    define_integer,
    define_millimetres,
)
from bids_xai.core.input_spec import FIELDS_OF_VIEW, PREPROCESSORS
from bids_xai.core.modality import MODALITIES
from bids_xai.core.version import VERSION
from bids_xai.errors import UsageError
from bids_xai.explain.methods import CHOICES, SCALES
from bids_xai.models.spec import SLICE_AXES
from bids_xai.settings import ALL_LAYERS, NO_EXPLAINER, Settings

LEVELS = ("participant", "group")
LEVEL_SYNONYMS = {"subject": "participant", "dataset": "group"}
"""As the BIDS execution specification names the levels."""
USAGE = """bids_xai BIDS OUT participant [--model MODEL] [options]
       bids_xai BIDS OUT group [--model MODEL] [options]
       bids_xai --demo OUT [--modality dwi]
       bids_xai --fetch
       bids_xai --export-model MODEL DIRECTORY"""
DESCRIPTION = (
    "Estimate Alzheimer's disease from T1w and diffusion MRI, and show where in the brain the "
    "evidence lies. For research only: not a medical device."
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee bids_xai --help.")


def create_option_group(parser: Parser, title: str) -> Callable[..., None]:
    """Return a function that adds an option, and its underscore aliases, to the group `title`."""
    group = parser.add_argument_group(title)

    def add_option(flags: str, help_text: str, **keywords: Any) -> None:
        primary_flag, *aliases = flags.split()
        dest = primary_flag[2:].replace("-", "_")
        if (default := getattr(Settings, dest, None)) not in (None, False, ()):
            help_text += f" (default: {default})"
        group.add_argument(primary_flag, help=help_text, **keywords)
        underscored = {f"--{flag[2:].replace('-', '_')}" for flag in (primary_flag, *aliases)}
        if hidden_flags := sorted({*aliases, *underscored} - {primary_flag}):
            group.add_argument(*hidden_flags, dest=dest, help=argparse.SUPPRESS, **keywords)

    return add_option


def build_parser() -> Parser:
    """Return the parser. Options that are not passed are omitted from its result."""
    parser = Parser(
        prog="bids_xai",
        usage=USAGE,
        description=DESCRIPTION,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    optional: dict[str, Any] = {"nargs": "?", "default": None}
    parser.add_argument("bids_dir", type=Path, help="the BIDS dataset; only read", **optional)
    parser.add_argument("output_dir", type=Path, help="the directory for derivatives", **optional)
    parser.add_argument(
        "analysis_level",
        help="participant (or subject): preprocess, classify, explain and report; "
        "group (or dataset): train, calibrate, evaluate and report",
        **optional,
    )
    parser.add_argument("--version", action="version", version=f"bids_xai {VERSION}")
    parser.add_argument(
        "--demo",
        type=Path,
        nargs="?",
        const=Path("demo"),
        metavar="OUT",
        help="simulate a small cohort and run both levels on it, with no network",
    )
    parser.add_argument(
        "--fetch",
        action="store_true",
        help="download the published model, the healthy reference heads, hippodeep's weights and "
        "the templates, and preprocess the heads, for a machine without a network",
    )
    parser.add_argument(
        "--export-model",
        type=Path,
        nargs=2,
        metavar=("MODEL", "DIRECTORY"),
        help="write a copy of the trained model OUT/models/NAME for sharing, if that copy passes "
        "the membership-inference audit",
    )
    parser.add_argument("--rewrite-model", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(
        "--bids-exec-spec",
        action="store_true",
        help="print this command's Boutiques descriptor",
    )
    for add_options in (
        _add_selection_options,
        _add_table_options,
        _add_preprocessing_options,
        _add_training_options,
        _add_explanation_options,
        _add_execution_options,
    ):
        add_options(parser)
    return parser


def _add_selection_options(parser: Parser) -> None:
    add_option = create_option_group(parser, "select")
    add_option(
        "--participant-label --subject-label",
        "people to process, with or without sub-, or a file with one on each line (default: all)",
        **LABELS_OPTION,
    )
    add_option(
        "--session-label",
        "sessions to process, likewise; scans without a session are kept (default: all)",
        **LABELS_OPTION,
    )
    add_option(
        "--modality",
        "modalities to process (default: all found)",
        **LIST_OPTION,
        **define_choices(*MODALITIES),
    )
    add_option(
        "--bids-filter-file",
        "pybids filters under the keys t1w and dwi, as for fMRIPrep",
        **FILE_OPTION,
    )
    add_option(
        "--bids-database-dir",
        "a saved pybids index, made there if there is none",
        **DIRECTORY_OPTION,
    )
    add_option(
        "--derivatives",
        "outputs of fMRIPrep, sMRIPrep or Clinica's t1-linear whose brain masks and affines to "
        "reuse, as DIR or NAME=DIR",
        **LIST_OPTION,
        **DIRECTORY_OPTION,
    )
    add_option(
        "--skip-bids-validator --skip-bids-validation", "do not validate the dataset", **FLAG_OPTION
    )


def _add_table_options(parser: Parser) -> None:
    add_option = create_option_group(parser, "read the tables")
    add_option(
        "--diagnosis-column",
        "the column of diagnoses (default: diagnosis, dx, research_group or group)",
        metavar="NAME",
    )
    add_option(
        "--age-column",
        "the column of ages (default: age_at_scan, age and the like)",
        metavar="NAME",
    )
    add_option(
        "--ad-labels",
        "values of the positive class (default: AD, Dementia and the like)",
        **LABELS_OPTION,
    )
    add_option(
        "--cn-labels",
        "values of the negative class (default: CN, control, HC and the like)",
        **LABELS_OPTION,
    )
    add_option(
        "--class-names",
        "what to call those two classes (default: their labels, such as pMCI and sMCI; AD and CN "
        "for numeric codes)",
        nargs=2,
        metavar=("POSITIVE", "NEGATIVE"),
    )
    add_option(
        "--classes",
        "train on these values of the diagnosis column, controls first, such as CN MCI AD; "
        "NAME=VALUE,VALUE names a class of other values, such as MCI=2,3",
        metavar="CLASS",
        **LIST_OPTION,
    )
    add_option(
        "--target-column",
        "train a regression on this numeric column, such as age or mmse",
        metavar="NAME",
    )
    add_option(
        "--female-labels", "values of sex that mean female (default: F, female)", **LABELS_OPTION
    )
    add_option("--male-labels", "values of sex that mean male (default: M, male)", **LABELS_OPTION)


def _add_preprocessing_options(parser: Parser) -> None:
    add_option = create_option_group(parser, "preprocess")
    add_option(
        "--preprocessor",
        "auto follows the model, else the derivatives in OUT, else takes builtin for qiu2022, "
        "else fsl where installed, else builtin; none takes stripped scans in template space",
        **define_choices("auto", *PREPROCESSORS),
    )
    add_option(
        "--template",
        "MNI152NLin2009cAsym from TemplateFlow (default), or embedded: nilearn's, with no download",
        metavar="NAME",
    )
    add_option(
        "--field-of-view",
        "the paper's 100 mm cube (default for T1w), for T1w both medial temporal lobes (mtl), the "
        "whole brain (default for DWI), or for DWI the native grid",
        **define_choices(*FIELDS_OF_VIEW),
    )
    add_option(
        "--dwi-resolution", "voxel size of the DWI grid (default: 3)", **define_millimetres(1, 8)
    )
    add_option("--skip-motion-correction", "the DWI series are corrected already", **FLAG_OPTION)
    add_option(
        "--include-qc-failures",
        "use scans that fail the registration or image check, flagged",
        **FLAG_OPTION,
    )


def _add_training_options(parser: Parser) -> None:
    add_option = create_option_group(parser, "train")
    architectures = [name for modality in MODALITIES.values() for name in modality.architectures]
    add_option(
        "--architecture",
        f"networks to train and compare: {', '.join(architectures)} (default: alexnet-2dc and qdl)",
        metavar="NAME",
        **LIST_OPTION,
        **define_choices(*architectures),
    )
    add_option(
        "--model-name",
        "the model's name in file names (default: the architecture without its hyphen)",
        metavar="NAME",
    )
    add_option(
        "--fine-tune",
        "start from this model's features, and not from scratch: qiu2022, or a model's directory",
        metavar="MODEL",
    )
    add_option(
        "--tune-layers",
        "with --fine-tune, how many of the last convolutions also learn: a number, or all; 0 "
        "fits a new head alone",
        metavar="N",
        type=_parse_layer_count,
    )
    add_option(
        "--recipe",
        "training settings: ours, or each paper's own",
        **define_choices("default", "paper"),
    )
    add_option("--epochs", "most epochs to train (default: the recipe's)", **define_integer(1))
    add_option(
        "--folds",
        "cross-validation folds (default: 1, a hold-out split; 5 for qdl's paper recipe)",
        **define_integer(1, 20),
    )
    add_option(
        "--leave-one-site-out",
        "test on each site in turn; with --folds, on groups of sites",
        **FLAG_OPTION,
    )
    add_option(
        "--split-file",
        "your own split: a table of participant_id, split and/or fold",
        **FILE_OPTION,
    )
    add_option("--slice-plane", "plane of a 2D+C network's slices", **define_choices(*SLICE_AXES))
    add_option(
        "--slice-step", "a 2D+C network sees one slice in this many", **define_integer(1, 50)
    )
    add_option(
        "--width",
        "a factor on the number of filters",
        type=BoundedNumber(float, 0.01, 4),
        metavar="X",
    )
    add_option(
        "--channels",
        "also train qdl on random subsets of this many channels",
        **LIST_OPTION,
        **define_integer(1),
    )
    add_option(
        "--random-seed",
        "seeds splits, training and references (default: 0)",
        **define_integer(0, 2**31),
    )
    add_option("--overwrite", "replace a finished model whose inputs have changed", **FLAG_OPTION)


def _add_explanation_options(parser: Parser) -> None:
    add_option = create_option_group(parser, "classify and explain")
    add_option(
        "--model",
        "one model's directory, a directory of them, qiu2022 (the published model), or none to "
        "preprocess only (default at participant level: $BIDS_XAI_MODEL, else OUT/models, else "
        "qiu2022); at group level, evaluate it instead of training",
        metavar="MODEL",
    )
    add_option(
        "--explainer",
        f"any of {', '.join(CHOICES)}; or none for scores without maps (default: swap; for "
        "qiu2022 and our own T1w networks also refined-swap; for DWI also the three of its paper; "
        "at group level also occlusion)",
        metavar="NAME",
        **LIST_OPTION,
        **define_choices(*CHOICES, NO_EXPLAINER),
    )
    add_option(
        "--target-class",
        "for a model of three or more classes, the one that the maps explain (default: the last)",
        metavar="CLASS",
    )
    add_option("--patch-size", "side of a swapped or occluded patch", **define_millimetres(2, 250))
    add_option(
        "--patch-stride", "step between patches (default: their size)", **define_millimetres(2, 250)
    )
    add_option("--n-references", "references for each Swap Test", **define_integer(1, 100))
    add_option(
        "--references",
        "a model's private references directory, or a directory of them",
        **DIRECTORY_OPTION,
    )
    add_option(
        "--reference-draw",
        "references matched on site, age and sex, or at random as in the paper",
        **define_choices("matched", "random"),
    )
    add_option("--heatmap-scale", "scale of maps and region tables", **define_choices(*SCALES))
    add_option(
        "--quality-scans",
        "test scans on which group level measures the maps (default: 50; 10 for qiu2022)",
        **define_integer(0),
    )
    add_option(
        "--pathology-mask",
        "known pathology in template space, to score peaks against",
        **FILE_OPTION,
    )


def _add_execution_options(parser: Parser) -> None:
    add_option = create_option_group(parser, "run")
    add_option(
        "--nprocs --n-cpus --n-procs --nthreads", "cores to use (default: all)", **define_integer(1)
    )
    add_option(
        "--mem-mb --mem",
        "memory to stay within, by fewer workers (default: all)",
        **define_integer(1),
    )
    add_option(
        "--work-dir",
        "where scratch files go (default: the temporary directory, else OUT)",
        **DIRECTORY_OPTION,
    )
    add_option("--device", "auto, cpu, cuda or cuda:N", metavar="DEVICE")
    add_option("--use-plugin", "a nipype plugin's settings in YAML, such as Slurm's", **FILE_OPTION)
    add_option("--reports-only", "redraw the pages from the derivatives in OUT", **FLAG_OPTION)


def _parse_layer_count(text: str) -> int:
    if text.lower() != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a number of layers, or all; got {text!r}")
    return min(int(text), ALL_LAYERS) if text.isdecimal() else ALL_LAYERS
