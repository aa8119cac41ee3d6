"""Train a text classifier, and export it as a SavedModel that takes raw strings and returns labels.

It needs the `tensorflow` extra, and downloads nothing. Point TF Serving at `<output>/sentiment`.
"""

from airflow.sdk import DAG, Param, task

from tensorferry.operators import ExportModelOperator, SaveCheckpointOperator

STEPS = 200

with DAG(
    "tensorferry_sentiment",
    schedule=None,
    doc_md=__doc__,
    params={"output": Param("~/tensorferry-demo", type="string", description="The folder for the results.")},
):

    @task
    def write_vocabulary(params):
        from sentiment_demo import reviews

        return reviews.write_vocabulary(f"{params['output']}/sentiment-training/vocabulary.txt")

    trained = SaveCheckpointOperator(
        task_id="train_and_save",
        function="sentiment_demo.model:train",
        arguments={"steps": STEPS},
        destination="{{ params.output }}/sentiment-training/checkpoints",
        step=STEPS,
        overwrite=True,
    )
    ExportModelOperator(
        task_id="export",
        source=trained.output,
        destination="{{ params.output }}/sentiment",
        format="saved_model",
        inputs=["string[batch]"],
        preprocessors=[
            {"function": "sentiment_demo.processors:tokenizer", "arguments": {"vocabulary": write_vocabulary()}}
        ],
        function="sentiment_demo.model:logits",
        postprocessors=["sentiment_demo.processors:best", "sentiment_demo.processors:label"],
        examples=[["The crew was kind!", "Our cabin was dirty and noisy.", ""], ["Punctual"]],
    )
