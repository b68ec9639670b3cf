"""What a draft method is: something that adds guesses to each sequence's tree."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from outrider.config import EngineConfig
from outrider.decoding.history import History
from outrider.decoding.pipeline import LogitsPipeline
from outrider.models.heads import Head, HeadConfig
from outrider.models.heads.builder import HeadBuilder
from outrider.models.heads.files import HeadTensors
from outrider.models.interface import Model
from outrider.wire import bands
from outrider.wire.worker_pb2 import Proposal, ProposeTask, ResetReply, Tree
from outrider.workers.sequences import CachedSequence


@dataclass(eq=False)
class Node:
    path: tuple[int, ...] = ()  # the tokens from the root's child down to it
    band: int = 0  # of the drafter's confidence, as in `wire/bands.py`
    rate: float = 1.0  # the chance that it is accepted, if its parent is
    children: dict[int, "Node"] = field(default_factory=dict)
    ranks: tuple[int, ...] | None = None  # each node's rank among its siblings along the path, if a model gave all


class Draft:
    """One sequence's guesses, merged on shared prefixes. The likeliest of them become its proposal."""

    def __init__(
        self,
        sequence: CachedSequence,
        task: ProposeTask,
        hit_rates: Sequence[float],
        assumed_prefix: tuple[int, ...] = (),
        *,
        stem: tuple[int, ...] = (),
    ) -> None:
        """A draft that is made ahead follows `assumed_prefix`, tokens that the target has not yet committed. The last
        of them is the draft's root. `stem` is another name for that argument."""
        self.sequence, self.task, self.history = sequence, task, sequence.history
        self.assumed_prefix, self.hit_rates = assumed_prefix or stem, hit_rates
        self._rates = bands.PRIORS if task.repeatable else hit_rates
        self.width = max(1, task.width)
        self.max_nodes = task.max_nodes or task.max_len
        self.root = Node(ranks=())
        self.stored: list[Node] = []  # the nodes whose KV the drafter holds, in the order of their entries
        self.scratch = Tree()  # nodes that the target computes and draws after, but never accepts

    @property
    def stem(self) -> tuple[int, ...]:
        """Another name for `assumed_prefix`, which drafters outside this package may use."""
        return self.assumed_prefix

    def add(self, parent: Node, token: int, band: int) -> Node:
        """A token that is guessed twice keeps the band with the higher hit rate."""
        node = parent.children.setdefault(token, Node((*parent.path, token), rate=-1))
        if self._rates[band] > node.rate:
            node.band, node.rate = band, self._rates[band]
        return node

    def add_chain(self, parent: Node, guesses: Iterable[tuple[int, int]]) -> None:
        """Add (token, band) pairs in a row, as far as the depth, the grammar and the reasoning phase allow."""
        for token, band in itertools.islice(guesses, max(0, self.task.max_len - len(parent.path))):
            if not self.history.walk_to((*self.assumed_prefix, *parent.path, token)):
                return
            parent = self.add(parent, token, band)

    def add_forced(self, node: Node) -> None:
        """Add the text that a constraint forces after `node`, if there is any."""
        guide, has_room = self.history.guide, len(node.path) < self.task.max_len
        if guide and has_room and not self.task.repeatable and self.history.walk_to(self.assumed_prefix + node.path):
            self.add_chain(node, ((token, bands.FORCED()) for token in guide.forced_tokens()))

    def lineage(self, node: Node) -> list[Node]:
        """The nodes from the root down to `node`."""
        nodes = [self.root]
        for token in node.path:
            nodes.append(nodes[-1].children[token])
        return nodes

    def best(self) -> dict[Node, float]:
        """The root and the nodes that fit the task, likeliest first, each with its chance of being accepted."""
        kept: dict[Node, float] = {}
        arrival = itertools.count()
        heap = [(-1.0, next(arrival), self.root)]
        while heap and len(kept) <= self.max_nodes:
            negated, _, node = heapq.heappop(heap)
            kept[node] = -negated
            for child in sorted(node.children.values(), key=lambda child: -child.rate)[: self.width]:
                heapq.heappush(heap, (negated * child.rate, next(arrival), child))
        return kept

    def proposal(self) -> Proposal:
        """The best nodes, of which those with stored KV come first, and then the scratch nodes."""
        best = self.best()
        stored = list(itertools.takewhile(lambda node: node in best, self.stored))
        ordered = list(dict.fromkeys([self.root, *stored, *best]))
        nodes = ordered[1:]
        numbers = {node.path: number for number, node in enumerate(ordered)}
        tree = Tree(
            tokens=[*(node.path[-1] for node in nodes), *self.scratch.tokens],
            parents=[
                *(numbers[node.path[:-1]] for node in nodes),
                *(parent + len(nodes) if parent else 0 for parent in self.scratch.parents),
            ],
            scratch=len(self.scratch.tokens),
        )
        return Proposal(tree=tree, bands=[node.band for node in nodes], stored=len(stored))


@dataclass(frozen=True)
class DrafterContext:
    """What a drafter is created from, in its worker's process."""

    flags: EngineConfig
    pipeline: LogitsPipeline
    pages: int  # of KV cache
    max_len: int  # of a sequence
    head: Head[HeadConfig] | None  # if `--draft` names one
    builder: Callable[[HeadTensors], HeadBuilder]  # makes a head's layers from its tensors
    load_model: Callable[[], Model]  # if `--draft` names one


class Drafter(ABC):
    """A drafter cannot change the output, only how soon it comes."""

    model: Model | None = None  # a language model whose cache follows the sequences' tokens

    @classmethod
    def create(cls, context: DrafterContext) -> "Drafter":
        """A drafter whose constructor takes arguments overrides this."""
        return cls()

    def describe(self, reply: ResetReply) -> None:  # noqa: B027 (most need nothing)
        """Tell the coordinator which KV pages and hidden states it needs."""

    def has_guesses(self, history: History) -> bool:
        """False saves merging its guesses into a tree that another drafter has grown on the device."""
        return True

    def foresee(self, drafts: Sequence[Draft]) -> list[Draft]:
        """For tasks with `ahead`, guess the target's likeliest verdicts, and return an empty draft that follows each.
        The drafts of one sequence must be next to each other."""
        return []

    @abstractmethod
    def extend(self, drafts: Sequence[Draft]) -> int:
        """Catch up on each sequence and add to its tree. Returns how many passes of a model that took."""
