"""`@task.save_checkpoint`, with real worker processes."""

import importlib.util
import io
import sys
import textwrap
import zipfile

import numpy as np
import pytest

import tensorferry


@pytest.fixture
def build(tmp_path, monkeypatch):
    """The operator of a DAG's file that has `code`, whose function `make` is decorated and called."""

    def run(code):
        header = f"from airflow.sdk import DAG, task\nOUT = {str(tmp_path / 'out')!r}\n"
        (path := tmp_path / "dag_file.py").write_text(header + textwrap.dedent(code))
        spec = importlib.util.spec_from_file_location("unimportable_name", path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.dag.task_dict["make"]

    return run


def test_the_function_runs_without_airflow_and_with_what_it_uses_of_its_file(build, tmp_path):
    operator = build('''
        import xml.dom.minidom
        from dataclasses import dataclass
        from functools import partial

        import jax
        import numpy as np
        from jax.numpy import bfloat16 as half

        SIZES = {"w": 2}
        SIZES["w"] += 1

        @dataclass
        class Config:
            size: int = SIZES["w"]

        @partial(jax.jit, static_argnums=0)
        def ones(size, scale=SIZES["w"]):
            return jax.numpy.ones(size, half) * scale

        def factory(offset):
            @task.save_checkpoint(
                destination=OUT, step=4
            )
            def make(first, second=10, *, ds=None, **more) -> dict[str, DAG]:
                import sys
                text = """a
          b"""
                return {
                    "w": ones(Config().size),
                    "sum": np.int32(first + second + offset + more["third"]),
                    "text": f"{text} {ds} {xml.dom.minidom.__name__} {'airflow' in sys.modules}",
                }
            return make

        with DAG("d") as dag:
            factory(100)(1, third=1000)
    ''')
    result = operator.execute({"ds": "today"})
    tree = tensorferry.load(result["uri"])
    assert result["step"] == 4 and not operator.multiple_outputs
    assert (tree["sum"], tree["text"]) == (1111, "a\n  b today xml.dom.minidom False")
    assert tree["w"].dtype.name == "bfloat16" and np.array_equal(tree["w"], [3, 3, 3])


@pytest.mark.parametrize("setup", ["thing = object()", "def thing(x): return x\nthing = functools.cache(thing)"])
def test_what_cannot_be_sent_is_named(build, setup):
    from airflow.sdk.exceptions import AirflowFailException

    code = "with DAG('d') as dag:\n @task.save_checkpoint(destination=OUT)\n def make(): return thing\n make()"
    with pytest.raises(AirflowFailException, match=r"make uses 'thing'.*inside the function"):
        build(f"import functools\n{setup}\n{code}").execute({})


@pytest.mark.parametrize("code", [None, "helper.py"])
def test_a_remote_pool_gets_the_function_and_the_module_beside_the_dag(build, tmp_path, monkeypatch, code):
    from tensorferry.hooks.local_pool import LocalPool
    from tensorferry.stages.worker import Order

    (tmp_path / "helper.py").write_text("VALUE = 42")
    monkeypatch.setattr(LocalPool, "is_remote", True)
    orders = []
    monkeypatch.setattr(
        "tensorferry.hooks.accelerator_pool.Order", lambda **fields: orders.append(fields) or Order(**fields)
    )
    operator = build(f"""
        with DAG("d") as dag:
            @task.save_checkpoint(destination=OUT, code={code!r})
            def make():
                import helper
                return {{"value": helper.VALUE}}
            make()
    """)
    assert tensorferry.load(operator.execute({})["uri"]) == {"value": 42}
    [order] = orders
    assert not order["python_path"] and len(zipfile.ZipFile(io.BytesIO(order["code"])).namelist()) == 2
