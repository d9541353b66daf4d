from lorapod.process.log_lines import LogLines


def lines_of(*chunks, seconds_apart=0):
    lines, now = [], [0]
    log = LogLines(lines.append, clock=lambda: now[0])
    for chunk in chunks:
        log.feed(chunk)
        now[0] += seconds_apart
    log.close()
    return lines


def test_any_bytes_in_any_pieces():
    data = "é😀\r\n".encode() + b"\xff\x00\x1b[31mred\x1b[0m\nno newline"
    assert lines_of(data) == lines_of(*(bytes([byte]) for byte in data)) == ["é😀", "\ufffdred", "no newline"]


def test_a_progress_bar_shows_every_ten_seconds_and_at_its_end():
    redraws = [f"\r{n}%|#| [00:01]".encode() for n in range(101)]
    lines = lines_of(*redraws, b"\ndone\n", seconds_apart=0.25)
    assert [line.split("%")[0] for line in lines] == ["0", "40", "80", "100", "done"]
    assert len(lines_of(*[b"\n\r 5%|#| [00:01]\x1b[A"] * 500)) <= 2


def test_an_endless_line_is_cut_between_words():
    lines = lines_of(*[b"a" * 10, b"a" * 10 + b" "] * 5000)
    assert max(map(len, lines)) < 9000
    assert " ".join(lines).split() == ["a" * 20] * 5000
