"""Works out, from a model's own files, how to tell it which language to read and which to write."""

from dataclasses import dataclass
from typing import Any

from dkd.config.languages import LanguageCode
from dkd.errors import UserError
from dkd.translate.line_translator import language_token, languages_in

_MAX_LANGUAGES_LISTED = 12
_LANGUAGE_FAMILIES = "mul afa bat bnt cel fiu gem gmq gmw iir inc ine itc roa sem sla trk urj zle zls zlw"


@dataclass(frozen=True)
class Direction:
    """What a model is given so that it translates from one language into another."""

    prefix: str = ""
    """The text that goes before each source sentence."""
    src_lang: str | None = None
    """The source language in the tokenizer's own spelling, for a tokenizer that marks it."""
    start_token_id: int | None = None
    """The decoder's first token, where that is not the configuration's."""
    forced_token_id: int | None = None
    """A token that must follow the decoder's first."""


@dataclass(frozen=True)
class DirectionFinder:
    """Finds the `Direction` from `source` to `target` for one model, and refuses a language that the model lacks."""

    model_name: str
    source: str
    target: str

    def for_student(self, tokenizer: Any, targets: list[str]) -> Direction:
        """Returns the direction for a dkd export that learned to write `targets`."""
        target = self.student_target(languages_in(tokenizer.get_added_vocab()), targets)
        return Direction(start_token_id=tokenizer.convert_tokens_to_ids(language_token(target)))

    def student_target(self, known_languages: list[str], targets: list[str]) -> str:
        """Returns a dkd export's own code for the target language, among the `targets` that it learned to write."""
        target = self._match_target(targets)
        # A student has a token for each of its two languages, and reads the one that it is not asked to write.
        self._check_offered("read", self.source, [language for language in known_languages if language != target])
        return target

    def for_pretrained(self, config: Any, tokenizer: Any) -> Direction:
        """Returns the direction for a T5, a Marian, an M2M-100, an NLLB or an mBART."""
        if not names_languages(config, tokenizer):
            raise self._refusal("write", self.target, [])

        tasks = _t5_translation_tasks(config)
        if tasks:
            return self._for_t5(tasks)
        if config.model_type == "marian":
            return self._for_marian(tokenizer)
        return self._for_language_tokens(tokenizer)

    def _for_t5(self, tasks: dict[str, Any]) -> Direction:
        """Returns the prefix that T5's configuration lists under a task such as `translation_en_to_de`."""
        prefixes: dict[str, dict[str, str]] = {}  # By source, and then by target.
        for task, settings in tasks.items():
            source, target = task.removeprefix("translation_").split("_to_")
            prefixes.setdefault(source, {})[target] = settings.get("prefix", "")

        source = self._match_source(list(prefixes))
        target = self._match_target(list(prefixes[source]))
        return Direction(prefix=prefixes[source][target])

    def _for_marian(self, tokenizer: Any) -> Direction:
        """Returns a prefix such as `>>deu<<` for a Marian that writes several languages, and otherwise none."""
        # A Marian lists its source languages as in `de+nl`. One that names only families, or nothing, is not checked.
        sources = tokenizer.source_lang.split("+") if tokenizer.source_lang else []
        if not all(_is_language_family(source) for source in sources):
            self._check_offered("read", self.source, sources)

        targets = [code.strip("<>") for code in tokenizer.supported_language_codes]
        if targets:
            return Direction(prefix=f">>{self._match_target(targets)}<< ")
        if tokenizer.target_lang:
            self._check_offered("write", self.target, [tokenizer.target_lang])
        return Direction()

    def _for_language_tokens(self, tokenizer: Any) -> Direction:
        """Returns the direction for a model with a token for each language.

        NLLB spells German `deu_Latn`, M2M-100 `__de__` and mBART `de_DE`.
        """
        # Where the tokenizer has no table of languages, they are taken to be the added tokens with an underscore.
        token_ids = getattr(tokenizer, "lang_code_to_id", None)
        if not token_ids:
            token_ids = {token: token_id for token, token_id in tokenizer.get_added_vocab().items() if "_" in token}

        codes = sorted(token_ids)
        source = self._match_source(codes)
        target = self._match_target(codes)
        return Direction(src_lang=source, forced_token_id=token_ids[target])

    def _check_offered(self, verb: str, language: str, offered: list[str]) -> None:
        """Refuses a language that matches none of the `offered` codes. `verb` is "read" or "write"."""
        if not LanguageCode(language).best_match(offered):
            raise self._refusal(verb, language, offered)

    def _match_source(self, offered: list[str]) -> str:
        """Returns the model's own code for the source language, among the codes that it offers."""
        code = LanguageCode(self.source).best_match(offered)
        if not code:
            raise self._refusal("read", self.source, offered)
        return code

    def _match_target(self, offered: list[str]) -> str:
        """Returns the model's own code for the target language, among the codes that it offers."""
        code = LanguageCode(self.target).best_match(offered)
        if not code:
            raise self._refusal("write", self.target, offered)
        return code

    def _refusal(self, verb: str, language: str, offered: list[str]) -> UserError:
        """Returns the error for a language that the model cannot `verb`, which is "read" or "write".

        The message lists those of the model's `offered` codes that are related to the language, or else all of them.
        """
        suggestions = list(dict.fromkeys(LanguageCode(language).related(offered) or offered))
        if len(suggestions) > _MAX_LANGUAGES_LISTED:
            suggestions = [*suggestions[:_MAX_LANGUAGES_LISTED], "…"]
        listing = ", ".join(suggestions) or "no language"
        return UserError(
            f"{self.model_name} does not {verb} {language}: its files name {listing}. Give one, or another model."
        )


def names_languages(config: Any, tokenizer: Any) -> bool:
    """Returns whether a pretrained model's files say how to ask it for a translation."""
    return bool(_t5_translation_tasks(config)) or config.model_type == "marian" or hasattr(tokenizer, "src_lang")


def _t5_translation_tasks(config: Any) -> dict[str, Any]:
    tasks = getattr(config, "task_specific_params", None) or {}
    return {task: settings for task, settings in tasks.items() if task.startswith("translation_")}


def _is_language_family(code: str) -> bool:
    """Returns whether a Marian's code, such as `mul` or `roa`, names a group, whose members its files do not list."""
    return not LanguageCode(code).is_valid or code in _LANGUAGE_FAMILIES.split()
