from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from cityahead.cli.options import (
    From,
    JobName,
    Lanes,
    Recording,
    Repo,
    Version,
    run_async,
)
from cityahead.cli.reading import (
    AllowInvalid,
    DayFirst,
    DecimalMark,
    Encoding,
    LocalZone,
    Repeats,
    TimeFormat,
    dialect,
)
from cityahead.operators.registry import find_job

if TYPE_CHECKING:
    from cityahead.operators.events import EventBatch
    from cityahead.operators.interfaces import Options
    from cityahead.pipeline.inference.model import Model

EXPERIMENT_SAMPLE_COUNT = 4000


def study(
    job_name: JobName,
    recording: Recording,
    out: Annotated[Path, Option(file_okay=False, help="The directory for study.json and the plots.")],
    repo: Repo = None,
    version: Version = None,
    since: From = None,
    lanes: Lanes = None,
    samples: Annotated[int, Option(min=1, help="The number of predictions to evaluate.")] = 100,
    timezone: LocalZone = None,
    day_first: DayFirst = None,
    time_format: TimeFormat = None,
    decimal: DecimalMark = None,
    encoding: Encoding = None,
    repeats: Repeats = None,
    allow_invalid: AllowInvalid = False,
) -> None:
    """Measure how faithful the explanations are."""
    import msgspec

    from cityahead.api import require_training_extra
    from cityahead.cli.display import create_progress_bar, print_table
    from cityahead.pipeline.faithfulness import FaithfulnessEvaluator, average_shifts, draw_samples
    from cityahead.pipeline.inference.model import Model
    from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
    from cityahead.pipeline.inference.repository import Repository
    from cityahead.pipeline.options import build_options
    from cityahead.pipeline.recordings.read import read_events
    from cityahead.pipeline.settings import load_settings

    require_training_extra()
    job, settings = find_job(job_name), load_settings(repo=repo)
    repository, options = Repository(settings.get_repo_uri()), build_options(settings, since, lanes)
    reading = dialect(timezone, day_first, time_format, decimal, encoding, repeats, allow_invalid)
    out.mkdir(parents=True, exist_ok=True)

    async def run_study() -> None:
        from cityahead.training.plots import plot_shifts

        versions = repository.list_versions(job.name) if version is None else [version]
        model = await Model.load(
            job, versions[-1], repository, OnnxRuntimeBackend(settings.threads, settings.device)
        )
        events = read_events([recording], job, job.schema.with_channels(model.metadata.channels), reading)
        evaluator = FaithfulnessEvaluator(model, options)
        drawn_samples = draw_samples(model, events, options, samples)
        with create_progress_bar() as bar:
            shifts = average_shifts(
                [
                    await evaluator.measure_shifts(events, sample)
                    for sample in bar.track(drawn_samples, description="Rebuilding")
                ]
            )
        rows = [(s.removed, s.count, s.top, s.random, s.top / s.random if s.random else "") for s in shifts]
        print_table(
            "Mean shift of the prediction", ("removed", "predictions", "top", "random", "ratio"), rows
        )
        bars = {f"{kind} {s.removed}": getattr(s, kind) for s in shifts for kind in ("top", "random")}
        plot_shifts(job.name, bars, out / "removal.png")
        tables = {}
        if find_spec(f"cityahead.training.{job.name}.study"):
            models = [
                await Model.load(job, n, repository, OnnxRuntimeBackend(settings.threads, settings.device))
                for n in versions
            ]
            tables = await _run_experiments(models, events, options, out)
            for name, table in tables.items():
                print_table(name, ("metric", "value"), table.items())
        report = msgspec.json.encode(
            {"version": model.metadata.version, "removal": shifts, "experiments": tables}
        )
        (out / "study.json").write_bytes(msgspec.json.format(report) + b"\n")

    run_async(run_study())


async def _run_experiments(
    models: "list[Model]", events: "EventBatch", options: "Options", output_directory: Path
) -> dict[str, dict[str, float]]:
    """Run the job-specific experiments on the newest of `models` for each preset and window length."""
    from cityahead.pipeline.faithfulness import draw_samples
    from cityahead.pipeline.inference.batching import concatenate_tensors

    newest_models = {
        "{preset} preset, window of {window}".format(**model.metadata.settings): model for model in models
    }
    drawn_samples, inputs = draw_samples(models[0], events, options, EXPERIMENT_SAMPLE_COUNT), {}
    for name, model in newest_models.items():
        adapter = model.job.create_adapter(model.metadata, options)
        tensors = concatenate_tensors([adapter.build_inputs(sample) for sample in drawn_samples])
        inputs[name] = tensors, await model.infer(tensors), adapter
    tables: dict[str, dict[str, float]] = import_module(
        f"cityahead.training.{models[0].job.name}.study"
    ).study(inputs, output_directory)
    return tables
