"""What a layer needs in order to build its part of the model."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.kernels.norm import Norm
from moeray.workers.collectives.group import Group
from moeray.workers.collectives.mesh import Mesh
from moeray.workers.feeds import Feed
from moeray.workers.kv import PagedKV
from moeray.workers.layers.costs import Costs
from moeray.workers.weights import Weights

if TYPE_CHECKING:
    from moeray.workers.layers.moe import MoE

AnyFeed = TypeVar("AnyFeed", bound=Feed)


@dataclass(frozen=True)
class Shard:
    weights: Weights
    kv: PagedKV
    mesh: Mesh
    config: EngineConfig
    max_model_len: int
    max_tokens: int  # of a step
    max_drafts: int = 0  # the most tentative tokens that a stream has in a step
    # Layers add to these as they are built, as they do to `weights` and `kv`.
    feeds: list[Feed] = field(default_factory=list)
    mixtures: list["MoE"] = field(default_factory=list)
    costs: Costs = field(default_factory=Costs)

    def beside_model(self) -> "Shard":
        """For layers that a plain step does not run, such as a drafter's."""
        return replace(self, mixtures=[], costs=Costs(scans=self.costs.scans))

    def feed(self, feed: AnyFeed) -> AnyFeed:
        if feed not in self.feeds:
            self.feeds.append(feed)
        return feed

    @property
    def group(self) -> Group:
        return self.mesh.tensor

    @property
    def dispatches(self) -> bool:
        """Whether tokens travel to other ranks' experts."""
        return self.mesh.stage.size > (1 if self.config.enable_expert_parallel else self.group.size)

    def stage_layers(self, count: int) -> range:
        """This stage's part of `count` layers. Later stages get fewer: the last also has the head and the sampler."""
        stage, stages = self.mesh.place.stage, self.mesh.stages
        if stages > count:
            raise StartupError(f"{count} layers cannot fill {stages} stages; lower --pipeline-parallel-size")
        each, extra = divmod(count, stages)
        return range(stage * each + min(stage, extra), (stage + 1) * each + min(stage + 1, extra))

    def share(self, count: int, what: str, replicable: bool = False) -> range:
        """This rank's part of `count` things. If `replicable`, several ranks may hold the same one."""

        def divides(ranks: int) -> bool:
            return count % ranks == 0 or (replicable and ranks % count == 0)

        rank, size = self.group.rank, self.group.size
        if not divides(size):
            *most, last = (str(ranks) for ranks in range(1, max(size, 8) + 1) if divides(ranks))
            sizes = f"{', '.join(most)} or {last}" if most else last
            raise StartupError(f"{count} {what} do not divide over {size} ranks; use --tensor-parallel-size {sizes}")
        start = rank * count // size
        return range(start, start + max(count // size, 1))

    def norm(self, name: str, width: int, eps: float, branch_scale: float = 1.0, centred: bool = False) -> Norm:
        return Norm(self.weights.gains([f"{name}.weight"], width, centred), eps, branch_scale)
