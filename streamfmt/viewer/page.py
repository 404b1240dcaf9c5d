"""Puts a page together: a heading, the table of columns, and a grid of samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamfmt.datasets.mixture import Mixture
from streamfmt.order.permutation import Ints
from streamfmt.viewer.markup import Markup, joined, note, tag
from streamfmt.viewer.samples import Card, read_cards
from streamfmt.viewer.style import PAGE_STYLE, STYLE
from streamfmt.viewer.summary import column_table
from streamfmt.viewer.values import fields

#: Every page starts so, which tells it from a file that must not be replaced unasked.
PAGE_START = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="streamfmt">'
)

_NOTEBOOK_SAMPLES = 8

# The page runs no script and loads nothing, whatever should find its way into it.
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"

_MOST_SOURCES = 8


class Section(NamedTuple):
    """Samples that are shown under one heading, by their sources and their indices there."""

    heading: str
    sources: Ints
    indices: Ints

    @classmethod
    def at(cls, heading: str, mixture: Mixture, indices: Ints) -> Section:
        """Return the samples that a dataset or a mixture has at these indices."""
        if mixture.recipe is None or not len(indices):
            return cls(heading, np.zeros_like(indices), indices)
        return cls(heading, *mixture.recipe.unshuffled(indices))


def page(mixture: Mixture, sections: Sequence[Section]) -> str:
    """Return a whole HTML file, which needs no other."""
    return joined(
        Markup(PAGE_START),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", _title(mixture)),
        tag("style", Markup(PAGE_STYLE)),
        tag("body", _view(mixture, sections)),
        Markup("</html>\n"),
    )


def notebook_view(mixture: Mixture) -> str:
    """Return the first samples, as HTML for a notebook's cell."""
    first = np.arange(min(len(mixture), _NOTEBOOK_SAMPLES))
    return str(_view(mixture, [Section.at(f"The first {len(first)}", mixture, first)]))


def _view(mixture: Mixture, sections: Sequence[Section]) -> Markup:
    cards = [list(read_cards(mixture, section.sources, section.indices)) for section in sections]
    grids = (
        joined(
            tag("h2", section.heading),
            tag("div", *(_card(mixture, card) for card in section_cards), class_="sf-grid"),
        )
        for section, section_cards in zip(sections, cards)
        if section_cards
    )
    table = column_table(mixture, [card for section_cards in cards for card in section_cards])
    header = tag("header", tag("h1", _title(mixture)), note(_subtitle(mixture)))
    # The last two classes keep a notebook from setting text between dollar signs as a formula.
    css_classes = "sf-view tex2jax_ignore mathjax_ignore"
    return tag(
        "div",
        tag("style", Markup(STYLE)),
        header,
        tag("div", table, class_="sf-columns"),
        *grids,
        class_=css_classes,
    )


def _title(mixture: Mixture) -> str:
    return (
        mixture.views[0].table.url
        if mixture.recipe is None
        else f"A mixture of {len(mixture.views):,} sources"
    )


def _subtitle(mixture: Mixture) -> str:
    table, count = mixture.views[0].table, len(mixture)
    length = f"{count:,} {table.noun.lower()}{'' if count == 1 else 's'}"
    if mixture.recipe is None:
        return f"{length} · version {table.version}"
    named = [f"{mixture.label(source)}: {view.table.url}" for source, view in enumerate(mixture.views)]
    if len(named) > _MOST_SOURCES:
        named[_MOST_SOURCES:] = ["…"]
    return " · ".join([f"{length} an epoch", *named])


def _card(mixture: Mixture, card: Card) -> Markup:
    source = "" if mixture.recipe is None else f" of source {mixture.label(card.source)}"
    figures, others = [], {}
    for key, preview in card.previews.items():
        if preview.is_media:
            figures.append(tag("figure", preview.markup, title="" if key is None else key))
        else:
            others[key] = preview.markup
    body = others[None] if list(others) == [None] else fields(others)
    if card.error is not None:
        body = tag("div", card.error, class_="sf-text sf-error")
    return tag("article", tag("h3", f"#{card.index}{source}"), *figures, tag("div", body, class_="sf-fields"))
