"""Finds a run's data files, and checks their rows."""

import glob
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from driver.prepare import data_command, environment_rows, hub_data
from driver.prepare.hub import HubError, ModelSource
from tandem.chat.export import Chat
from tandem.chat.template import TOOL_ROLES
from tandem.chat.tokenizer import Tokenizer, template_of
from tandem.config.data_source import Source
from tandem.config.schema import Config
from tandem.data import columns
from tandem.data.prompts import TRAIN, Prompt, Prompts, datasets_of
from tandem.data.rows import Rows
from tandem.images.processor import Images
from tandem.images.store import ImageStore
from tandem.models.architecture import Architecture
from tandem.rewards import slime
from tandem.rewards.builtin import LABEL_CHECKS
from tandem.system.errors import InputError, did_you_mean
from tandem.system.text import read_text

ROWS_TO_RENDER, TOKENS_TO_RENDER = 1000, 200_000
"""That is enough to find a template, a tokenizer or a limit that can't work, in well under a second."""
MAX_HELD_OUT = 100_000


class DataCheck:
    def __init__(self, config: Config, env: Mapping[str, str], *, may_skip: bool, check_labels: bool = True) -> None:
        """With `may_skip`, data that needs `data.prepare` or an unreachable Hub gets a note and is not checked."""
        self._config, self._env, self._may_skip = config, env, may_skip
        self._datasets = datasets_of(config)
        if unknown := [name for name in config.data.ignore if name.lower() not in columns.KNOWN]:
            hint = did_you_mean(unknown[0], sorted(columns.KNOWN))
            raise InputError(f"data.ignore: a column called {unknown[0]!r} is only metadata in any case.{hint}")
        self._check_labels = config.generates and check_labels
        self.files: dict[str, list[Path]] = {}
        self.rows: dict[str, Rows] = {}
        self.notes: list[str] = []
        self.blockers: list[str] = []
        """What was only noted, but would stop a real run."""
        self.chat = Chat(_read_template(config.data.template) if config.data.template else None)
        self.longest = 0
        """The most tokens of any training row that was rendered and fits."""

    def read(self, *kinds: str) -> None:
        """Reads and checks every row of the sources of these kinds."""
        for name, dataset in self._datasets.items():
            source = Source.parse(dataset.source)
            if source.kind not in kinds or (files := self._find(source, name)) is None:
                continue
            self.files[dataset.source] = files
            self.rows[name] = rows = dataset.read(self.files)
            if not name.startswith(TRAIN) and len(rows) > MAX_HELD_OUT:
                raise InputError(f"{source} has over {MAX_HELD_OUT:,} rows to evaluate on. Add a slice, as @[:1000].")
            rewards = [dataset.reward, *self._config.reward.add] * self._check_labels
            if rows.spool.passed != (checks := repr((dataset.data, dataset.kind, rewards))):
                check_rows(rows, rewards)
                rows.spool.keep(checks)

    def first_with_images(self) -> str | None:
        """Names the first row that has an image, among the first of each source. It needs no file of the model's."""
        first = ((rows, rows[at]) for rows in self.rows.values() for at in range(min(len(rows), ROWS_TO_RENDER)))
        return next((rows.where(row) for rows, row in first if row.images), None)

    def prompts(self, model_folder: Path, model: Architecture) -> dict[str, Prompts]:
        tokenizer = Tokenizer(model_folder, self.chat.template, images := Images(model_folder, model, ImageStore()))
        if model.image_options:
            images.of_size((64, 64))  # So that a wrong option isn't blamed on a row.
        found = {name: Prompts(rows, self._datasets[name], tokenizer, model) for name, rows in self.rows.items()}
        if self.chat.template and any(each.template.token_after_reply is None for each in found.values()):
            raise InputError(
                f"data.template: {self._config.data.template} ends a reply with no special token that {model_folder} "
                "has, so the model could not learn to stop. Take a template of its own family."
            )
        return found

    def render(self, model_folder: Path, model: Architecture) -> None:
        """Renders and tokenizes the first rows of each source, and notes what the user should know about them."""
        for name, prompts in self.prompts(model_folder, model).items():
            fitting: list[int] = []
            noted: Counter[str] = Counter()
            num_rows = num_tokens = 0
            while num_rows < min(len(prompts), ROWS_TO_RENDER) and (num_tokens < TOKENS_TO_RENDER or not fitting):
                prompt = prompts[num_rows]
                size = max(len(side.tokens) for side in prompt.sides)
                num_rows, num_tokens = num_rows + 1, num_tokens + size
                fitting += [size] * prompts.fits(prompt)
                noted.update({*prompt.notes, *_remarks(prompt, prompts, self._config.data.ignore)})
            num_fit = len(fitting)
            if name.startswith(TRAIN):
                self.longest = max([self.longest, *fitting])
                self.chat = Chat(self.chat.template, prompts.stop_tokens or self.chat.stop_tokens)
            if not num_fit:
                raise prompts.none_fits(num_rows)
            among = f"{'the first ' * (num_rows < len(prompts))}{num_rows} prompts of {prompts.rows.spool.source}"
            self.notes += [f"In {number} of {among}, {note}." for note, number in noted.most_common(5)]
            if num_fit < num_rows:
                self.notes.append(f"Dropped {num_rows - num_fit} of {among}: they are {prompts.rule}.")

    @cached_property
    def _environments(self) -> dict[Source, Path | str]:
        sources = [Source.parse(each.source) for each in self._datasets.values()]
        wanted = [each for each in sources if each.kind == "environment"]
        return environment_rows.write(wanted, self._config.run.workdir, self._env)

    def _find(self, source: Source, name: str) -> list[Path] | None:
        if source.kind == "builtin":
            return []
        if source.kind == "file":
            return matching(Path(source.name))
        if source.kind == "hub":
            try:
                return hub_data.download(source, for_training=name.startswith(TRAIN))
            except HubError as error:
                if not self._may_skip:
                    raise
                self.blockers.append(f"The data was not checked. {error}")
                return None
        if source.kind == "environment":
            if isinstance(found := self._environments[source], Path):
                return [found]
            if not self._may_skip:
                raise InputError(found)
            self.blockers.append(f"The data was not checked. {found}")
            return None
        command, workdir = self._config.data.prepare, self._config.run.workdir
        if not (folder := data_command.output_of(command, workdir)).is_dir():
            if self._may_skip:
                self.notes.append(f"{source} was not checked, since data.prepare has yet to run.")
                return None
            data_command.run_once(command, workdir, self._env)
        if not (files := matching(folder / source.name))[0].exists():
            written = ", ".join(sorted(path.name for path in folder.iterdir())[:20])
            raise InputError(f"data.prepare wrote no {source.name}. In {folder} it wrote {written}.")
        return files


def _read_template(name: str) -> str:
    if Path(name).is_absolute() and not Path(name).is_dir():
        text: str | None = read_text(Path(name))
    else:
        try:
            text = template_of(ModelSource.of(name).fetch(weights=False))
        except HubError as error:
            raise InputError(f"data.template: {str(error).splitlines()[0]}") from None
        except InputError:
            raise InputError(f"data.template: {name} is no file, no folder and no model's name or Hub id.") from None
    if not text or "messages" not in text:
        raise InputError(f"data.template: {name} has no chat template.")
    return text


def _remarks(prompt: Prompt, prompts: Prompts, ignored: tuple[str, ...]) -> Iterator[str]:
    """Yields a remark for each ambiguity in how the row was read."""
    for name in columns.filled(prompt.row.metadata, ignored).keys() & {*columns.SYSTEM, "history"}:
        yield f"the column {name!r} is a part of the conversation. --data.ignore {name} leaves it out"
    if prompt.rejected and prompt.text == prompt.rejected.text:
        yield "both replies are the same, so the pair teaches nothing"
    if prompts.model.image_token is not None and prompt.tokens.min() >= 0:
        for name, value in prompt.row.metadata.items():
            if columns.MEDIA_FILE.search(str(value).strip("[]'")):
                yield f"the model doesn't see the file in {name!r}. If it should, give --data.images_key {name}"
        if "<image>" in str(prompt.row.prompt):
            yield "the prompt has <image>, but the row has no image"
    texts = (message["content"] for message in prompt.messages if message["role"] not in TOOL_ROLES)
    if spelled := next((word for text in texts for word in prompts.template.tokenizer.control.spelled_in(text)), None):
        yield (
            f"a message spells {spelled}, which becomes that token. For text that has the template in it already, "
            "give --data.chat_template false"
        )


def matching(path: Path) -> list[Path]:
    """Returns the files that a glob pattern matches, or else the path itself."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file in it, or several by a pattern such as '{path}/train*'.")
    found = [] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (it is absolute)
    return list(map(Path, found)) or [path]


def names_something(path: Path) -> bool:
    """Whether the path is a folder, a file, or a pattern that matches a file."""
    return path.is_dir() or matching(path)[0].exists()


def check_rows(rows: Rows, rewards: list[str]) -> None:
    checks = [(name, LABEL_CHECKS[name]) for name in rewards if name in LABEL_CHECKS]
    for row in rows:
        for name, check in checks:
            try:
                check(row.label, *[row.metadata.get("entry_point")] * (name == "code"))
                if name in slime.REWARDS:
                    slime.kind_of(row.metadata)
            except ValueError as error:
                raise InputError(
                    f"{rows.where(row)}: the reward {name} {error}. Fix the label, or choose another reward.name."
                ) from None
