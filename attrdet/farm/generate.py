"""Generation: a pool of actors works through a run's unfinished shards."""

import posixpath
from dataclasses import replace

from attrdet.console import progress, say
from attrdet.farm.session import Session
from attrdet.stages.planning import Work
from attrdet.store.plan import shards_of


def generate(session: Session, work: Work, workers: int | None) -> None:
    if not work.pending:
        say("Every shard is finished already.")
        work.run.write_manifest(work.run.manifest.model_copy(update={"recipe": work.recipe}))
        return
    work = replace(work, gpu=any(node.get("GPU") for node in session.nodes()))
    slots = session.slots(workers, len(work.pending))
    from attrdet.farm.actors import Generator
    from attrdet.farm.pool import Pool

    name = f"generate-{posixpath.basename(work.run.folder.root)}"
    with Pool(name, Generator, (work.images, work.run.folder, work.recipe), slots) as pool:
        facts = pool.ask("describe", work.labels, work.from_folders)
        pool.ask("check", work.sample, facts.classes)
        work.commit(facts)
        say(f"Attacking {work.recipe.victim} ({facts.path}) on {slots}.")
        finished = sum(receipt.photos for receipt in work.receipts.values())
        done, by_shard = float(finished), dict[int, float]()
        with progress("generate", "photos", len(work.plan), finished) as update:
            for shard, photos in pool.run(shards_of(work.plan, work.pending)):
                done += photos - by_shard.get(shard.index, 0)
                by_shard[shard.index] = photos
                update(round(done, 6))
