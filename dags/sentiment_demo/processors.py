"""From raw text to tokens, and from logits to labels."""

import jax
import tensorflow as tf

from tensorferry import JaxDataProcessor, TfDataProcessor

from .reviews import LABELS


def tokenizer(vocabulary: str) -> TfDataProcessor:
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(vocabulary, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    table = tf.lookup.StaticHashTable(lines, default_value=0)

    def tokenize(text):
        words = tf.strings.split(tf.strings.regex_replace(tf.strings.lower(text), "[[:punct:]]", " "))
        # One more column, since a symbolic length cannot be 0 and a batch may hold only empty strings.
        return tf.pad(table.lookup(words).to_tensor(), [[0, 0], [0, 1]])

    return TfDataProcessor(tokenize)


@JaxDataProcessor
def best(logits):
    return logits.argmax(-1), jax.nn.softmax(logits).max(-1)


@TfDataProcessor
def label(index, score):
    return {"label": tf.gather(LABELS, index), "score": score}
