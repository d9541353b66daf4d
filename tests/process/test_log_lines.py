from lorapod.process.log_lines import LogLines


def lines_of(*chunks, seconds_apart=0):
    """Feed the chunks to a LogLines, and return the lines that it writes."""
    lines = []
    now = 0
    log = LogLines(lines.append, clock=lambda: now)
    for chunk in chunks:
        log.feed(chunk)
        now += seconds_apart
    log.close()
    return lines


def test_any_bytes_give_the_same_lines_however_they_are_split():
    data = "é😀\r\n".encode() + b"\xff\x00\x1b[31mred\x1b[0m\nno newline"
    single_bytes = [bytes([byte]) for byte in data]
    expected = ["é😀", "\ufffdred", "no newline"]
    assert lines_of(data) == expected
    assert lines_of(*single_bytes) == expected


def test_a_progress_bar_shows_every_ten_seconds_and_at_its_end():
    redraws = [f"\r{n}%|#| [00:01]".encode() for n in range(101)]
    lines = lines_of(*redraws, b"\ndone\n", seconds_apart=0.25)
    assert [line.split("%")[0] for line in lines] == ["0", "40", "80", "100", "done"]


def test_a_nested_progress_bar_does_not_flood_the_log():
    redraws = [b"\n\r 5%|#| [00:01]\x1b[A"] * 500
    assert len(lines_of(*redraws)) <= 2


def test_an_endless_line_is_cut_between_words():
    half_words = [b"a" * 10, b"a" * 10 + b" "] * 5000
    lines = lines_of(*half_words)
    assert max(map(len, lines)) < 9000
    assert " ".join(lines).split() == ["a" * 20] * 5000
