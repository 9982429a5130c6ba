"""Results as horizontal bars. The colours have contrast on both white and near-black."""

from itertools import groupby

from benchmarks.peers.field import BROKERS

TEXT, DUTO, PEER = "#767d86", "#2f81f7", "#9198a1"
WIDTH, LEFT, LONGEST, ROW = 600, 100, 430, 22


def draw(title, results):
    scale = LONGEST / max(result["median"] for result in results)
    shapes, y = [f'<text y="16">{title}</text>'], 16
    for broker, group in groupby(results, lambda result: result["broker"]):
        y += ROW + 8
        shapes.append(f'<text y="{y}" font-weight="bold">{BROKERS[broker]}</text>')
        for result in group:
            y += ROW
            length = max(1, round(result["median"] * scale))
            colour = DUTO if result["name"] == "Duto" else PEER
            shapes += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{result["name"]}</text>',
                f'<rect x="{LEFT}" y="{y - 13}" width="{length}" height="16" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6}" y="{y}">{figure(result["median"])}</text>',
            ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 10}" '
        f'role="img" font-family="sans-serif" font-size="14" fill="{TEXT}">'
    )
    return "\n".join([opening, f"<title>{title}</title>", *shapes, "</svg>\n"])


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
