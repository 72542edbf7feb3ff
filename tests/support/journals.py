"""Small journals to build tests from."""

from shoal.tracking import events
from shoal.tracking.journal import Entry, JournalWriter, read_journal
from shoal.tracking.mlflow import uri

ODD = "a[1]//b <script> [red]"


def launched(job, number=1, run_id="id", restore_step=0, model=None, length=3):
    shared = job.stages[0].model_dump(mode="json") | {"steps": length, "fingerprints": {}}
    stages = [
        shared | {"name": name, "index": index, "first_step": 1 + index * length}
        for index, name in enumerate(["one", ODD])
    ]
    stored = uri.stored_job(job, "http://user:secret@server")
    return events.Launched(number, run_id, stored, model or {}, None, stages, restore_step)


def steps(numbers, loss=1.0):
    for step in numbers:
        stage = "one" if step <= 3 else ODD
        if step in (numbers[0], 4):
            yield events.StageStarted(stage, "data=1", 10, 5)
        yield events.Stepped(step, stage, {"loss": loss, "step_time_s": 1.0, "tokens_per_s": 5.0})


def journal(*recorded):
    return [Entry(number, 1000.0 + number, event) for number, event in enumerate(recorded, 1)]


def write_notices(folder, texts):
    writer = JournalWriter(folder, lambda: None)
    for text in texts:
        writer.add(events.Notice(str(text)))
        writer.flush()


def notices(folder, after=0):
    return [entry.event.text for entry in read_journal(folder, after)]
