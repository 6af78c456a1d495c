from astra_fx.integrations.data.token_sequences import create_token_sequences
from tests.integrations.checkpoints import LINES, create_tokenizer


def test_create_token_sequences_tokenizes_only_a_sample_of_long_text():
    tokenizer, lengths = create_tokenizer(), []

    def record_input_length(text, **options):
        lengths.append(len(text))
        return tokenizer(text, **options)

    sequences, count = create_token_sequences(LINES * 2000, record_input_length, 16, 8)
    assert [len(sequence) for sequence in sequences] == [16] * 8
    assert 45_000 < count < 55_000
    assert sum(lengths) < 5_000
