"""Has LLVM compile its own kind of source, for the CPU of this machine."""

from collections.abc import Callable

_MAX_LINES_TO_UNROLL = 10_000
"""In a longer program, unrolling loops would add much to the time to compile, and gain little."""


def compile_source(source: str) -> Callable[[str], int]:
    """Compiles the source, and returns a function that gives the address of each function in it by name.

    The machine code is freed when the returned function is, so keep that for as long as the addresses are used.
    """
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    module = binding.parse_assembly(source)
    module.triple = binding.get_process_triple()
    module.data_layout = str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    # An env's loops are short, so vector instructions would gain little, and they add much to the time to compile.
    options.loop_vectorization = False
    options.loop_unrolling = source.count("\n") < _MAX_LINES_TO_UNROLL
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine.get_function_address
