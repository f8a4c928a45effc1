"""Downloads the files of one split of a Hub dataset. It never runs the dataset's own code."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

from driver.prepare.hub import hub_client
from tandem.config.data_source import DATA_FILE, Source
from tandem.data.records import MAX_BYTES, read_records
from tandem.system import paths
from tandem.system.errors import InputError
from tandem.system.publish import write_file

KEYWORDS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
IN_FOLDER, IN_FILE = r"(^|[-._ 0-9/])({})([-._ 0-9][^/]*)?/", r"(^|[-._ 0-9/])({})[-._ 0-9][^/]*$"
NO_DATA = re.compile(r"(^|/)((config|dataset_infos?|dataset_dict)\.json$|\.|__[^/]*/)")


def download(source: Source, *, for_training: bool) -> list[Path]:
    """Returns the split's files. Later calls reuse them without the network, so a run keeps its revision."""
    key = hashlib.sha256(f"{source} {for_training} {KEYWORDS}".encode()).hexdigest()[:16]
    record = paths.home() / "data" / f"{key}.json"
    with suppress(OSError, ValueError):
        if all(map(Path.exists, known := list(map(Path, json.loads(record.read_text()))))):
            return known
    advice = "\nFor a gated or private dataset, set HF_TOKEN. Without the Hub, give the path of a file."
    with hub_client(f"{source.name} is no file, and", advice, quiet=False) as hub:
        files = _fetch(hub, source, for_training)
    record.parent.mkdir(parents=True, exist_ok=True)
    write_file(record, json.dumps(list(map(str, files))))
    return files


def _fetch(hub: Any, source: Source, for_training: bool) -> list[Path]:
    repo, *words = source.name.split(":")
    info = hub.dataset_info(repo, files_metadata=True, timeout=10)
    sizes = {each.rfilename: each.size or 0 for each in info.siblings or () if DATA_FILE.search(each.rfilename)}
    configs = (info.card_data.to_dict() if info.card_data else {}).get("configs") or [{"config_name": "default"}]
    names = choose_files(repo, sorted(sizes), configs, words, for_training)
    files, rows_missing = [], source.rows_needed
    if rows_missing is None and sum(sizes[name] for name in names) > MAX_BYTES:
        raise InputError(f"{source} is over the limit of {MAX_BYTES >> 30} GiB. Add a slice, such as @[:1000000].")
    for name in names:
        files.append(Path(hub.hf_hub_download(repo, name, repo_type="dataset", revision=info.sha)))
        if rows_missing:
            rows_missing -= sum(1 for _ in islice(read_records(files[-1], [""]), rows_missing))
            if not rows_missing:
                break
    return files


def choose_files(
    repo: str, names: Sequence[str], configs: list[dict[str, Any]], words: Sequence[str], for_training: bool
) -> list[str]:
    """Picks files by the dataset's card, or else by their names. `words` name a subset, a split, or both."""
    by_name = {str(each.get("config_name", "default")): each for each in configs}
    usual = [name for name, each in by_name.items() if each.get("default") or name == "default" or len(by_name) == 1]
    if words and words[0] in by_name:
        subset, *words = words
    elif usual and len(words) < 2:
        subset = usual[0]
    else:
        raise InputError(f"{repo} has the subsets {', '.join(by_name)}. Name one, as {repo}:SUBSET:SPLIT.")
    if not (splits := _splits(names, by_name[subset])):
        raise InputError(f"{repo} has no JSON Lines, JSON, CSV or Parquet files. data.prepare can make one.")
    split = words[0] if words else next(iter(splits)) if len(splits) == 1 else "train" if for_training else None
    if split not in splits:
        raise InputError(f"{repo} has the splits {', '.join(splits)}. Name one, as {repo}:{subset}:SPLIT.")
    return splits[split]


def _splits(names: Sequence[str], config: dict[str, Any]) -> dict[str, list[str]]:
    folder, splits = f"{config['data_dir'].rstrip('/')}/" if config.get("data_dir") else "", dict[str, list[str]]()
    if listed := config.get("data_files"):
        for entry in listed if isinstance(listed, list) else [listed]:
            split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
            for pattern in patterns if isinstance(patterns, list) else [patterns]:
                whole = (folder + pattern.removeprefix("./")).replace("**/", "*")
                splits.setdefault(str(split), []).extend(name for name in names if fnmatchcase(name, whole))
        return {split: files for split, files in splits.items() if files}
    inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    by_name = splits_by_name([name for name in inside if not NO_DATA.search(name)])
    return {split: _of_one_format([folder + name for name in files]) for split, files in by_name.items() if files}


def splits_by_name(names: list[str]) -> dict[str, list[str]]:
    """Finds the splits as `datasets` does: by its own shard names, or else folder names, or else file names."""
    splits: dict[str, list[str]] = {}
    for shard in filter(None, map(SHARD.fullmatch, names)):
        splits.setdefault(shard[1], []).append(shard[0])
    for pattern in (IN_FOLDER, IN_FILE):
        found = {split: [*filter(re.compile(pattern.format(words)).search, names)] for split, words in KEYWORDS.items()}
        splits = splits or {split: files for split, files in found.items() if files}
    return splits or {"train": names}


def _of_one_format(names: list[str]) -> list[str]:
    """Keeps the files of one format, since a repo may hold the same rows in two."""
    return [name for name in names if Path(name).suffix == Path(names[-1]).suffix]
