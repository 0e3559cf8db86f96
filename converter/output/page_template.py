"""The Jinja template of report.html. It has no script, and its policy forbids loading anything."""

MARK = '<!DOCTYPE html>\n<html lang="en" data-written-by="unjit">'

TEMPLATE = (
    MARK
    + """
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ name }} · unjit</title>
<style>
:root { color-scheme: light dark; --line: #8884; --dim: #888; --bar: #3b82d6; --good: #1f9a55; --bad: #d9483b; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; } h2 { margin-top: 2.2rem; font-size: 1.15rem; } h3 { font-size: 1rem; }
h1, p, li, td, dd, .row > * { overflow-wrap: anywhere; }
code { font: 0.9em ui-monospace, monospace; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0.2rem 1.2rem; } dd { margin: 0; }
table { border-collapse: collapse; width: 100%; }
td, th { padding: 0.3rem 0.6rem 0.3rem 0; text-align: left; vertical-align: top; border-top: 1px solid var(--line); }
ul { margin: 0; padding-left: 1.1rem; }
dt, th, .dim { color: var(--dim); font-weight: normal; }
.good { color: var(--good); font-weight: 600; } .bad { color: var(--bad); font-weight: 600; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.whole { white-space: nowrap; } .wide { overflow-x: auto; } .wide > * { min-width: 42rem; }
.row { display: grid; grid-template-columns: 3fr 3fr 3fr 7rem 6rem; gap: 0.6rem; border-top: 1px solid var(--line); }
.row { align-items: baseline; }
.row > :first-child { padding-left: calc(var(--depth, 0) * 1.1rem); }
.row > :first-child::before { content: ""; display: inline-block; width: 1rem; color: var(--dim); }
summary { cursor: pointer; } summary > :first-child::before { content: "▸" !important; }
details[open] > summary > :first-child::before { content: "▾" !important; }
.plot { display: grid; grid-template-columns: fit-content(45%) 1fr max-content; gap: 0.15rem 0.8rem; }
.plot > * { align-self: center; overflow-wrap: anywhere; }
.bar { height: 0.8rem; min-width: 1px; background: var(--bar); print-color-adjust: exact; }
</style>

<h1>{{ name }}</h1>
<dl>
{% for label, text, style in facts %}
<dt>{{ label }}</dt><dd class="{{ style }}">{{ text }}</dd>
{% endfor %}
</dl>

{% if targets or blockers %}
<h2>Targets</h2>
<div class="wide"><table id="targets">
<tr><th>target<th>verdict<th class="number">size<th class="number">a call<th class="number">the source<th>details
{% for target in targets %}
<tr><td class="whole">{{ target.name }}, {{ target.precision }}
<td class="whole {{ 'good' if target.status == 'verified' else 'bad' }}">{{ target.status }}
<td class="number">{{ target.size }}<td class="number">{{ target.time }}<td class="number">{{ target.source_time }}
<td><ul>{% for line in target.lines %}<li>{{ line }}{% endfor %}</ul>
{% endfor %}
{% for target, lines in blockers.items() %}
<tr><td class="whole">{{ target }}
<td class="whole {{ 'bad' if lines else 'good' }}">{{ "blocked" if lines else "nothing blocks it" }}
<td><td><td><td><ul>{% for line in lines %}<li>{{ line }}{% endfor %}</ul>
{% endfor %}
</table></div>
{% endif %}

{% for plot in plots %}
<h2>{{ plot.title }}</h2>
<p class="dim">{{ plot.caption }}</p>
<div class="plot">
{% for label, share, text in plot.bars %}
<code>{{ label }}</code><div class="bar" style="width: {{ share }}%"></div><span class="number">{{ text }}</span>
{% endfor %}
</div>
{% endfor %}

{% if rows %}
<h2>Modules</h2>
{% if not rows[0].output %}
<p class="dim">The model was not run, so it has no shapes or FLOPs here. Give an input with <code>--input</code>.</p>
{% endif %}
<div class="wide" id="modules">
<div class="row dim"><span>module</span><span>class</span><span>output</span>
<span class="number">parameters</span><span class="number">FLOPs</span></div>
{% for row in rows %}
{% set tag = "summary" if row.has_children else "div" %}
{% if row.has_children %}<details{{ " open" if row.is_open }}>{% endif %}
<{{ tag }} class="row" style="--depth: {{ row.depth }}"><code>{{ row.name }}</code><span>{{ row.class_name }}</span>
<span>{{ row.output }}</span><span class="number">{{ row.parameters }}</span><span class="number">{{ row.flops }}</span>
</{{ tag }}>{% for _ in range(row.closes) %}</details>{% endfor %}

{% endfor %}
</div>
{% endif %}

{% if passes is not none %}
<h2>Passes</h2>
<p class="dim">{{ passes_caption }}</p>
{% if passes %}
<table id="passes">
<tr><th>pass<th class="number">rewrites<th>what it does
{% for name, count, text in passes %}
<tr><td class="whole"><code>{{ name }}</code><td class="number">{{ count }}<td>{{ text }}
{% endfor %}
</table>
{% endif %}
{% endif %}

{% if ops %}
<h2>Ops</h2>
<p>{{ ops }}</p>
{% endif %}

<p class="dim">To see the graph itself, open the model or a target's file in
<a href="https://netron.app" rel="noreferrer">Netron</a>.</p>
</html>
"""
)
