"""One model on TensorRT: parse, build, load and run."""

import contextlib
from pathlib import Path
from typing import IO, Any, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple

from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.portable import calibrator, messages, plugins, releases, setup
from trt_bisect.portable import network as trt_network
from trt_bisect.portable import options as trt_options
from trt_bisect.portable.contexts import Sharing, unshared
from trt_bisect.portable.engine import Arrays, Engine
from trt_bisect.portable.logger import Log
from trt_bisect.portable.options import Options
from trt_bisect.portable.shared_kernels import SharedKernels
from trt_bisect.portable.stopwatch import Stopwatch


class Toolkit:
    """What a worker's builds share."""

    def __init__(self, trt: Any, wanted_plugins: Sequence[Any]) -> None:
        self.trt, self.log = trt, Log(trt)
        self._plugins = plugins.load_plugins(trt, self.log.logger, wanted_plugins)
        self.builder = setup.create_builder(trt, self.log.logger, self._last_words)
        self.calibrator: Any = None
        self.shared = SharedKernels()

    def load(self, plan: Any, options: Options, sharing: Sharing = unshared) -> Engine:
        runtime = self.trt.Runtime(self.log.logger)
        if options.engine_host_code_allowed and hasattr(runtime, "engine_host_code_allowed"):
            runtime.engine_host_code_allowed = True
        return Engine(self.trt, runtime, plan, self.failure, options.given, sharing)

    def failure(self, otherwise: str) -> RuntimeFailure:
        return RuntimeFailure(messages.cause_among(self.log.messages()) or otherwise)

    def _last_words(self) -> str:
        """Give the last message. Some releases log a failure to start CUDA as a warning."""
        said = self.log.messages()
        return said[-1].text if said else "it gave no reason"


class Build:
    """Takes one model through its phases. Its methods are called in their order here."""

    def __init__(
        self, toolkit: Toolkit, options: Options, kernels: Optional[str], warm: bool
    ) -> None:
        """`kernels` is the file that builds share, and `warm` whether this one may read it."""
        self._kernels, self._warm = kernels, warm
        self._toolkit, self._trt, self._options = toolkit, toolkit.trt, options
        self._settings = trt_options.checked(toolkit.trt, options, toolkit.builder)
        self._parsed: Any = None
        self._plan: Any = None
        toolkit.log.set_verbose(options.verbose)
        toolkit.log.clear()

    def parse(self, model: bytes, folder: Optional[str]) -> List[Dict[str, Any]]:
        """Gives the parser's errors, if it fails. `folder` has the external weights."""
        if folder and trt_options.product(self._trt).startswith("TensorRT 7.1"):
            raise BisectError("TensorRT 7.1 reads no external weights. Save the model as one file.")
        network = setup.create_network(self._trt, self._toolkit.builder, self._settings)
        parser = setup.create_parser(self._trt, network, self._toolkit.log.logger, self._settings)
        if setup.parse_model(self._trt, parser, model, folder and str(Path(folder, "model.onnx"))):
            self._parsed = model, network, parser  # The network may point into the other two.
            return []
        if not parser.num_errors:
            raise self._toolkit.failure("the parser gave no reason")
        logged = self._toolkit.log.messages()
        return [messages.as_data(parser.get_error(n), logged) for n in range(parser.num_errors)]

    def ranged_inputs(self) -> Dict[str, bool]:
        return setup.ranged_inputs(self._parsed[1])

    def build(
        self,
        profiles: Sequence[Dict[str, Any]],
        fp32_tensors: Dict[str, List[str]],
        *,
        unfused: bool,
        cache: Optional[bytes],
        samples: Optional[Iterable[Arrays]],
    ) -> Optional[bytes]:
        """With `samples` it calibrates, and gives the cache."""
        trt, options, toolkit, settings = self._trt, self._options, self._toolkit, self._settings
        (_model, network, _parser), self._parsed = self._parsed, None
        toolkit.log.clear()
        config = setup.create_config(trt, toolkit.builder, network, settings, fp32_tensors)
        added = setup.add_profiles(trt, toolkit.builder, network, config, profiles, settings)
        for profile in added:
            if samples is not None:
                config.set_calibration_profile(profile)
        levels = getattr(trt, "ProfilingVerbosity", None)
        if (options.verbose or unfused) and hasattr(levels, "DETAILED"):
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # For the inspector.
        if unfused:
            network.mark_unfused_tensors_as_debug_tensors()
        timings = setup.start_timings(trt, config, settings, users_timings(options))
        if options.configure:
            self._call_hook(network, config)
        if samples is not None:
            config.int8_calibrator = toolkit.calibrator = calibrator.feeding(trt, network, samples)
        elif cache:
            self._read_cache(cache, network, config)
        trt_network.set_ranges(trt, network, config, settings)
        # A build that fails may leave entries that spoil later ones, so it shares none.
        with self._sharing_timings(None if options.configure else timings, config):
            self._plan = releases.build_plan(toolkit.builder, network, config)
            # The scales are of use even if the build then fails.
            if not (self._plan is not None if samples is None else toolkit.calibrator.written):
                raise toolkit.failure("the builder gave no reason")
        return None if samples is None else toolkit.calibrator.written

    def load(self, *, unfused: bool, keeps_plan: bool = False) -> Dict[str, Dict[str, str]]:
        """Gives the types of the engine's "inputs" and "outputs"."""
        self._toolkit.log.clear()  # The build survived those.
        plan, self._plan = self._plan, self._plan if keeps_plan else None
        self._engine = engine = self._load(plan)
        if unfused:
            engine.show_unfused()
        return {"inputs": engine.kinds(engine.inputs), "outputs": engine.kinds(engine.outputs)}

    def inspect(self) -> str:
        return self._engine.inspect()

    def run(
        self,
        sample: Arrays,
        profiles: Optional[List[int]],
        timed: Any,
        specialised: bool = False,
        anew: bool = False,
        turn: int = 0,
    ) -> Tuple[Arrays, Any]:
        """Gives the outputs and the latency.

        The `turn` chooses among the `profiles` or, with none, among all that admit the sample.
        `anew` loads the engine again. Its specialised kernels are then compiled again, which does
        not always give the same ones.
        """
        stopwatch = Stopwatch(timed)
        if anew:
            del self._engine
            self._engine = self._load(self._plan)
        profiles = profiles or self._engine.profiles_for(sample)
        index = profiles[(turn + 1) // 2 % len(profiles)]  # Each gets both sets of kernels.
        return self._engine.run(sample, index, stopwatch, specialised), stopwatch.seconds

    @contextlib.contextmanager
    def _sharing_timings(self, cache: Any, config: Any) -> Iterator[None]:
        """Share a timing cache, which also gives a subgraph the whole model's tactics."""

        def merge(content: bytes) -> bool:  # The entries that it has already stay as they are.
            other = config.create_timing_cache(content)
            return other is not None and bool(cache.combine(other, False))

        with contextlib.ExitStack() as stack:
            if cache is not None:
                shared = self._toolkit.shared
                stack.enter_context(shared.using(cache, merge, self._kernels, warm=self._warm))
            yield

    def _load(self, plan: Any) -> Engine:
        path = self._options.engine
        if path is None:
            # The engine must not refer back to this build, or it would outlive its job.
            shared, kernels, warm = self._toolkit.shared, self._kernels, self._warm
            return self._toolkit.load(
                plan, self._options, lambda x: shared.using(x, x.deserialize, kernels, warm=warm)
            )
        try:
            with open_engine(path) as file:
                return self._toolkit.load(file.read(), self._options)
        except RuntimeFailure as error:
            remedy = messages.remedy_for_loading(self._toolkit.log.messages())
            raise BisectError(f"Cannot load {path}: {error}. {remedy}") from None

    def _read_cache(self, cache: bytes, network: Any, config: Any) -> None:
        given = self._options.given
        self._toolkit.calibrator = calibrator.reading(self._trt, given["calibrator"], cache)
        ends = map(network.get_input, range(network.num_inputs))
        for tensor in (*ends, *map(network.get_output, range(network.num_outputs))):
            scale = given["scales"].get(tensor.name)
            if tensor.dtype == self._trt.int8 and scale:  # These are checked before the cache.
                tensor.set_dynamic_range(-127 * scale, 127 * scale)
        config.int8_calibrator = self._toolkit.calibrator

    def _call_hook(self, network: Any, config: Any) -> None:
        try:
            self._options.configure(self._toolkit.builder, network, config)
        except Exception as error:
            raise BisectError(
                f"The configure hook raised {error!r}. "
                "Fix it, and note that it is also called for subgraphs of the model."
            ) from None
        for name in ("fp16", "bf16", "int8"):
            flag = getattr(self._trt.BuilderFlag, name.upper(), None)
            if flag is not None and config.get_flag(flag) and not getattr(self._options, name):
                raise BisectError(
                    f"The configure hook sets the {name.upper()} flag. "
                    f"Pass {name}=True as well, so that its rounding is allowed for."
                )


def users_timings(options: Options) -> bytes:
    """Read the user's timing cache, if one is given."""
    try:
        return Path(options.timing_cache).read_bytes() if options.timing_cache else b""
    except OSError as error:
        raise BisectError(
            f"Cannot read the timing cache {options.timing_cache}: {error.strerror}. "
            "Check the path, or drop the option."
        ) from None


def open_engine(path: str) -> IO[bytes]:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise BisectError(
            f"Cannot read the engine {path}: {error.strerror}. Check the path."
        ) from None
