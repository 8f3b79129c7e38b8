from headtally.runtime.loading import select_cpu_backend
from tests.engines.fixtures import requires_no_gpu


@requires_no_gpu
def test_without_a_gpu_doctor_names_the_cpu_backend_and_the_remedy(density_model, run_cli):
    process = run_cli("doctor", "--model", density_model.directory, in_process=True)
    assert process.returncode == 0
    assert (
        f"auto selects {select_cpu_backend()}, because no NVIDIA GPU can be used" in process.stdout
    )
    assert "nvidia-smi" in process.stdout


@requires_no_gpu
def test_doctor_suggests_compiling_and_detects_a_stale_engine(trt, density_model, run_cli):
    process = run_cli("doctor", "--model", density_model.directory, in_process=True)
    assert process.returncode == 0
    assert f"run: headtally compile {density_model.directory}" in process.stdout
    assert "pip install -r runtime/requirements-gpu.txt" in process.stdout

    run_cli("compile", density_model.directory, "--no-verify", in_process=True)
    process = run_cli("doctor", "--model", density_model.directory, in_process=True)
    assert process.returncode == 0
    assert (
        "auto selects tensorrt, because this model has engines\nIt starts, in fp32"
        in process.stdout
    )

    trt.__version__ = "11.4.0"
    process = run_cli("doctor", "--model", density_model.directory, in_process=True)
    assert process.returncode == 2
    assert "was built by TensorRT 10.3.0" in process.stdout
