"""Parses an English command into a semantic frame: which word fills which role.

Every content word is kept, so a word that the grammar does not know, such as "not", "if" or "or",
always changes the frame. A sentence outside the grammar gets a frame that is just its word list.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from perception.policies.language import lexicon as lex


class Slot(NamedTuple):
    step: int  # counted backward from 0 for the last, so a preparatory step renumbers no other
    role: str
    word: str


SemanticFrame: TypeAlias = tuple[Slot, ...]

VERB, DIRECTION, OBJECT, UNPARSED = "verb", "direction", "object", "unparsed"
OWNER_SUFFIX = ".owner"

_PHRASE_STARTS = lex.ARTICLES | lex.DETERMINERS | lex.PRONOUNS
_PREDICATES = {lex.SHOULD_GO, lex.SHOULD_BE, lex.IS}
_FUNCTION_WORDS = (
    lex.ARTICLES
    | lex.PRONOUNS
    | lex.PREPOSITIONS
    | lex.CONJUNCTIONS
    | _PREDICATES
    | {"", "of", "as", lex.IN_ORDER, lex.ENSURE}
)
_PHRASE_ENDS = _FUNCTION_WORDS | lex.PARTICLES | {*lex.ORDINALS, lex.MATCHING}


class _ParseError(Exception):
    """The sentence is outside the grammar."""


@dataclass(frozen=True)
class _NounPhrase:
    words: tuple[str, ...]  # modifiers, then the head noun
    owner: "_NounPhrase | None" = None  # "the lid of OWNER"
    reference: "_NounPhrase | None" = None  # "the lid that matches REFERENCE"
    attribute: str = ""  # "the lid of the same ATTRIBUTE as REFERENCE"

    def list_roles(self, role: str) -> Iterator[tuple[str, str]]:
        yield from ((f"{role}.modifier", word) for word in self.words[:-1])
        yield role, self.words[-1]
        if self.owner:
            yield from self.owner.list_roles(role + OWNER_SUFFIX)
        if self.reference:
            yield from self.reference.list_roles(f"{role}.reference")
        if self.attribute:
            yield f"{role}.attribute", self.attribute


@dataclass
class _Clause:
    verb: str = ""
    object: _NounPhrase | None = None
    particles: tuple[str, ...] = ()
    complements: tuple[tuple[str, _NounPhrase], ...] = ()  # each a preposition and its object

    def list_roles(self) -> Iterator[tuple[str, str]]:
        yield VERB, self.verb
        if self.object:
            yield from self.object.list_roles(OBJECT)
        yield from ((DIRECTION, particle) for particle in self.particles)
        for index, (preposition, phrase) in enumerate(self.complements):
            yield DIRECTION + str(index or ""), preposition
            yield from phrase.list_roles(f"complement{index}")


def parse_frame(tokens: tuple[str, ...], nominals: Container[str]) -> SemanticFrame:
    """`nominals` are words known to start a noun phrase, which then needs no article."""
    canonical = lex.canonicalize_tokens(tokens)
    try:
        clauses = _Parser(canonical, nominals).parse_clauses()
    except _ParseError:
        return tuple(Slot(0, UNPARSED, token) for token in canonical if token != ",")
    _fill_ellipses(clauses)
    clauses = _drop_preparation([_canonicalize_verb(clause) for clause in clauses])
    return tuple(
        Slot(len(clauses) - 1 - index, role, word)
        for index, clause in enumerate(clauses)
        for role, word in clause.list_roles()
    )


class _Parser:
    """Recursive descent, with one token of lookahead."""

    def __init__(self, tokens: list[str], nominals: Container[str]) -> None:
        self._tokens, self._nominals, self._index = tokens, nominals, 0
        self._clauses: list[_Clause] = []

    def parse_clauses(self) -> list[_Clause]:
        """In execution order. Ordinals must agree with the order in which the clauses come."""
        ordinals: list[tuple[int, int]] = []  # the index of a clause, and the index that it claims
        is_sequence = self._peek_token() == "then"
        while self._peek_token():
            if self._accept_token(lex.CONJUNCTIONS):
                continue
            if self._accept_token({lex.IN_ORDER}):
                is_sequence = True
            elif ordinal := self._accept_token(lex.ORDINALS):
                ordinals.append((len(self._clauses), lex.ORDINALS[ordinal]))
            else:
                self._clauses.append(self._parse_clause())
                is_trailing = self._peek_token(1) in lex.CONJUNCTIONS | {""}
                if is_trailing and (ordinal := self._accept_token(lex.ORDINALS)):
                    ordinals.append((len(self._clauses) - 1, lex.ORDINALS[ordinal]))
        count = len(self._clauses)
        if count < (2 if is_sequence or ordinals else 1) or self._tokens[-1] in lex.CONJUNCTIONS:
            raise _ParseError
        if any(index != (claimed if claimed >= 0 else count - 1) for index, claimed in ordinals):
            raise _ParseError
        return self._clauses

    def _peek_token(self, offset: int = 0) -> str:
        index = self._index + offset
        return self._tokens[index] if index < len(self._tokens) else ""

    def _accept_token(self, options: Container[str]) -> str:
        if (token := self._peek_token()) not in options:
            return ""
        self._index += 1
        return token

    def _read_content_word(self) -> str:
        if (token := self._peek_token()) in _FUNCTION_WORDS:
            raise _ParseError
        self._index += 1
        return token

    def _parse_clause(self) -> _Clause:
        clause = _Clause()
        if is_fronted := self._peek_token() in lex.PREPOSITIONS:  # "in Y, put X"
            self._parse_complements(clause)
            self._accept_token({","})
        is_ensured = bool(self._accept_token({lex.ENSURE}))
        if self._accept_token({lex.WANT}):  # "I want X in Y"
            clause.verb, clause.object = lex.IS, self._parse_noun_phrase()
            self._parse_complements(clause)
            return clause
        token, following = self._peek_token(), self._peek_token(1)
        if token in _PHRASE_STARTS or (token in self._nominals and following not in _PHRASE_STARTS):
            clause.object = self._parse_noun_phrase()
            clause.verb = self._accept_token(_PREDICATES)
            if is_fronted or (
                clause.verb != lex.SHOULD_GO and is_ensured != (clause.verb == lex.IS)
            ):
                raise _ParseError
        elif is_ensured:
            raise _ParseError
        else:
            clause.verb = self._read_content_word()
            is_shifted = self._peek_token() in lex.PARTICLES - lex.PREPOSITIONS  # "push back the X"
            if is_shifted and self._peek_token(1) in _PHRASE_STARTS:
                clause.particles = (self._accept_token(lex.PARTICLES),)
            if self._is_at_noun_phrase():
                clause.object = self._parse_noun_phrase()
        self._parse_complements(clause)
        return clause

    def _is_at_noun_phrase(self, offset: int = 0) -> bool:
        token = self._peek_token(offset)
        return token in _PHRASE_STARTS or token not in _PHRASE_ENDS

    def _parse_complements(self, clause: _Clause) -> None:
        while True:
            if self._peek_token() in lex.PREPOSITIONS and self._is_at_noun_phrase(1):
                preposition = self._accept_token(lex.PREPOSITIONS)
                clause.complements += ((preposition, self._parse_noun_phrase()),)
            elif not self._is_at_noun_phrase(1) and (particle := self._accept_token(lex.PARTICLES)):
                clause.particles += (particle,)
            elif self._peek_token() in lex.PREPOSITIONS | lex.PARTICLES:
                raise _ParseError
            else:
                return

    def _get_antecedent(self) -> _NounPhrase:
        if not self._clauses or not (phrase := self._clauses[-1].object):
            raise _ParseError
        return phrase

    def _parse_noun_phrase(self) -> _NounPhrase:
        if self._accept_token(lex.PRONOUNS):
            return self._get_antecedent()
        self._accept_token(lex.ARTICLES)
        words = [self._read_content_word()]
        while self._peek_token() not in _PHRASE_ENDS:
            words.append(self._read_content_word())
        if words[0] == "all" and len(words) > 1 and words[-1].endswith("s"):
            del words[0]  # a definite plural means the same
        if words[0] == lex.MATCHING and len(words) > 1 and self._clauses:
            antecedent, phrase = self._get_antecedent(), _NounPhrase(tuple(words[1:]))
            if antecedent.owner:  # "remember the size of X, and take the matching Y"
                return replace(phrase, reference=antecedent.owner, attribute=antecedent.words[-1])
            return replace(phrase, reference=antecedent)
        return self._parse_postmodifier(_NounPhrase(tuple(words)))

    def _parse_postmodifier(self, phrase: _NounPhrase) -> _NounPhrase:
        if self._accept_token({lex.MATCHING}):
            return replace(phrase, reference=self._parse_noun_phrase())
        match self._tokens[self._index :]:
            case ["of" | "with", "the", "same", attribute, "as", *_]:
                self._index += 5
            case ["of" | "with", "the", attribute, "of", *_]:
                self._index += 4
            case ["of", "its", attribute, *_]:
                self._index += 3
                return replace(phrase, reference=self._get_antecedent(), attribute=attribute)
            case ["of", *_]:
                self._index += 1
                return replace(phrase, owner=self._parse_noun_phrase())
            case _:
                return phrase
        return replace(phrase, reference=self._parse_noun_phrase(), attribute=attribute)


def _fill_ellipses(clauses: list[_Clause]) -> None:
    """Coordinated objects share one verb and one destination: "put X, then Y in Z"."""
    groups: list[list[_Clause]] = [[]]
    for clause in clauses:
        if clause.verb and any(other.verb for other in groups[-1]):
            groups.append([])
        groups[-1].append(clause)
    for group in groups:
        verb = next((clause.verb for clause in group if clause.verb), "")
        complete = [clause for clause in group if clause.particles or clause.complements]
        for clause in group:
            clause.verb = verb
            if len(complete) == 1:
                clause.particles, clause.complements = (
                    complete[0].particles,
                    complete[0].complements,
                )


def _canonicalize_verb(clause: _Clause) -> _Clause:
    verb, particles = clause.verb, clause.particles
    if verb in _PREDICATES and len(particles) == 1 and particles[0] in lex.STATE_VERBS:
        return replace(clause, verb=particles[0], particles=())
    if not (clause.object or particles) and [x for x, _ in clause.complements] in (["on"], ["off"]):
        ((particle, phrase),) = clause.complements  # "switch on X" is "switch X on"
        if verb not in lex.MOVE_VERBS:
            return _Clause(verb, phrase, (particle,))
    if (verb, particles) == ("pick", ("up",)):
        return replace(clause, verb="pick_up", particles=())
    if particles == ("down",) and [x for x, _ in clause.complements] in (["on"], ["in"]):
        clause = replace(clause, particles=())  # the preposition implies it
    if verb == lex.SHOULD_GO or (clause.complements and verb in lex.MOVE_VERBS | {lex.IS}):
        return replace(clause, verb=lex.MOVE)
    return clause


def _drop_preparation(clauses: list[_Clause]) -> list[_Clause]:
    """Removes each clause that the next one implies: "find X" or "take X", then "put it in Y"."""
    kept = [clauses[-1]]
    for clause in reversed(clauses[:-1]):
        following, target = kept[0], clause.object
        if target and not (clause.particles or clause.complements):
            phrases = [following.object, *(phrase for _, phrase in following.complements)]
            references = [phrase.reference for phrase in phrases if phrase and phrase.reference]
            is_used = target in phrases or (target.owner or target) in references
            if clause.verb in lex.ATTENTION_VERBS and is_used:
                continue
            if clause.verb in lex.GRASP_VERBS and following.verb not in lex.GRASP_VERBS:
                if target == following.object and following.complements:
                    continue
                clause = replace(clause, verb=lex.GRASP)
        kept.insert(0, clause)
    return kept
