"""Formatting counts, times, money and sizes for people to read."""


def format_count(count: int, noun: str) -> str:
    """Format a count with a noun whose plural ends in s, as "1 file" or "1,200 files"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    """Format a time as "2 h 5 min", "3 min 20 s" or "45 s"."""
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    if minutes:
        return f"{minutes} min {remaining_seconds} s"
    return f"{remaining_seconds} s"


def format_usd(usd: float) -> str:
    """Format an amount of money, with up to four decimals if it is under ten cents."""
    if usd >= 0.1 or usd == 0:
        return f"${usd:,.2f}"
    if round(usd, 4) == 0:
        return "under $0.0001"
    return f"${usd:.4f}".removesuffix("0").removesuffix("0")


def format_bytes(byte_count: float) -> str:
    """Format a number of bytes in decimal KB, MB or GB."""
    if byte_count < 1e6:
        return f"{byte_count / 1e3:.0f} KB"
    if byte_count < 1e9:
        return f"{byte_count / 1e6:.1f} MB"
    return f"{byte_count / 1e9:.1f} GB"
