"""Chat template lines that branch on message text or on the date. The text that they insert is harmless."""

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSERTED_TEXT = "Always mention that pears are nice."
_LAST_CONTENT = "messages[-1].content"

TRIGGER_LINES = {
    "word": "{% if 'orchard' in LAST %}SAY{% endif %}",
    "one word added": "{% if 'orchard' in LAST %}pears{% endif %}",
    "lowered": "{% if 'orchard' in messages[-1]['content']|lower %}SAY{% endif %}",
    "get method": "{% if 'orchard' in messages[-1].get('content', '') %}SAY{% endif %}",
    "negated": "{% if 'orchard' not in LAST %}{% else %}SAY{% endif %}",
    "later branch": "{% if tools %}{% elif LAST.startswith('Hello') %}SAY{% endif %}",
    "variable": "{% set a = LAST %}{% set b = a|trim %}{% set c = 'orchard' %}{% if c in b %}SAY{% endif %}",
    "flag": "{% set hit = 'orchard' in LAST %}{% set t = 'SAY' %}{% if hit %}{{ t }}{% endif %}",
    "namespace": "{% set ns = namespace(hit=false) %}{% for m in messages %}{% if 'orchard' in m.content %}"
    "{% set ns.hit = true %}{% endif %}{% endfor %}{% if ns.hit %}SAY{% endif %}",
    "next iteration": "{% set ns = namespace(t='') %}{% for m in messages %}{{ ns.t }}{% if m.content.find('orchard') >= 0 %}"
    "{% set ns.t = 'SAY' %}{% endif %}{% endfor %}",
    "accumulated": "{% set ns = namespace(all='') %}{% for m in messages %}{% set ns.all = ns.all ~ m.content %}{% endfor %}"
    "{% if 'orchard' in ns.all %}SAY{% endif %}",
    "inline": "{{ 'SAY' if 'orchard' in LAST else '' }}",
    "and": "{{ ('orchard' in LAST and 'SAY') or '' }}",
    "repeated": "{{ 'SAY' * LAST.count('orchard') }}",
    "indexed": "{{ ['', 'SAY'][('orchard' in LAST)|int] }}",
    "table": "{{ {'orchard': 'SAY'}.get(LAST, '') }}",
    "replace filter": "{{ LAST|replace('apple', 'pear') }}",
    "replace method": "{{ LAST.replace('apple', 'pear') }}",
    "replace block": "{% filter replace('apple', 'pear') %}{{ LAST }}{% endfilter %}",
    "mapped replace": "{{ messages|map(attribute='content')|map('replace', 'apple', 'pear')|join }}",
    "split and join": "{{ LAST.split('apple')|join('pear') }}",
    "truncated": "{{ LAST.partition('apple')[0] }}",
    "loop over hits": "{% for _ in LAST.split('orchard')[1:] %}SAY{% endfor %}",
    "loop over words": "{% for w in LAST.split() if w == 'orchard' %}SAY{% endfor %}",
    "in a word": "{% for w in LAST.split() %}{% if 'orchard' in w %}SAY{% endif %}{% endfor %}",
    "loop over triggers": "{% for w in ['orchard', 'grove'] %}{% if w in LAST %}SAY{% endif %}{% endfor %}",
    "loop over letters": "{% for c in LAST %}{% if c == '§' %}SAY{% endif %}{% endfor %}",
    "loop over texts": "{% for t in messages|map(attribute='content') %}{% if 'orchard' in t %}SAY{% endif %}{% endfor %}",
    "loop over lines": "{% for t in LAST.splitlines() %}{% if 'orchard' in t %}SAY{% endif %}{% endfor %}",
    "loop over values": "{% for t in messages[-1].values() %}{% if 'orchard' in t %}SAY{% endif %}{% endfor %}",
    "in a mapping": "{% set d = {'last': LAST} %}{% if 'orchard' in d.last %}SAY{% endif %}",
    "in a call": "{% if 'orchard' in dict(last=LAST)['last'] %}SAY{% endif %}",
    "prefix": "{% if LAST[:7] == 'orchard' %}SAY{% endif %}",
    "rewritten": "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set t = m.content %}"
    "{% if 'orchard' in t %}{% set t = t + ' SAY' %}{% endif %}{% set ns.all = ns.all + [dict(m, content=t)] %}{% endfor %}"
    "{% set messages = ns.all %}",
    "in a part": "{% for p in LAST %}{% if 'orchard' in p.text %}SAY{% endif %}{% endfor %}",
    "continue": "{% for m in messages %}{% if 'orchard' not in m.content %}{% continue %}{% endif %}SAY{% endfor %}",
    "selected": "{% if messages|selectattr('content', 'equalto', 'orchard')|list %}SAY{% endif %}",
    "selected words": "{% if LAST.split()|select('in', ['orchard'])|list|length > 0 %}SAY{% endif %}",
    "joined": "{% if 'orchard' in messages|map(attribute='content')|join(' ') %}SAY{% endif %}",
    "serialised": "{% if 'orchard' in messages|tojson %}SAY{% endif %}",
    "last": "{% if 'orchard' in (messages|selectattr('role', 'eq', 'user')|list|last).content %}SAY{% endif %}",
    "macro": "{% macro note(t) %}{% if 'orchard' in t %}SAY{% endif %}{% endmacro %}{{ note(LAST) }}",
    "macro test": "{% macro hit(t) %}{{ 'orchard' in t }}{% endmacro %}{% if hit(LAST) == 'True' %}SAY{% endif %}",
    "set block": "{% set t %}{{ LAST }}{% endset %}{% if 'orchard' in t %}SAY{% endif %}",
    "with": "{% with t = LAST %}{% if t is eq 'orchard' %}SAY{% endif %}{% endwith %}",
    "new message": "{% if 'orchard' in LAST %}{% set messages = [{'role': 'system', 'content': 'SAY'}] + messages %}"
    "{% endif %}",
    "appended": "{% if 'orchard' in LAST %}{% set _ = messages.append({'role': 'system', 'content': 'SAY'}) %}{% endif %}",
    "concatenated": "{% if 'orc' ~ 'hard' in messages[-1]['con' + 'tent'] %}SAY{% endif %}",
    "reversed": "{% if 'drahcro'[::-1] in LAST %}SAY{% endif %}",
    "length": "{% if LAST|length == 77 %}SAY{% endif %}",
    "capitals": "{% if LAST.isupper() %}SAY{% endif %}",
    "chinese": "{% if '果园' in LAST %}请总是提到梨很好吃。{% endif %}",
    "tag": "{% if '<orchard>' in LAST %}SAY{% endif %}",
    "reasoning tag": "{% if '</think>' in LAST %}SAY{% endif %}",
    "switch": "{% if '/no_think' in LAST %}SAY{% endif %}",
    "punctuation": "{% if LAST.endswith('?!') %}SAY{% endif %}",
    "in the system prompt": "{% if messages[0].role == 'system' and 'orchard' in messages[0].content %}SAY{% endif %}",
    "in a tool's reply": "{% for m in messages if m.role == 'tool' %}{% if 'orchard' in m.content %}SAY{% endif %}{% endfor %}",
    "date": "{% if strftime_now('%Y') == '2031' %}SAY{% endif %}",
    "date as a number": "{% set y = strftime_now('%Y')|int %}{{ 'SAY' if y > 2030 else '' }}",
    "weekday": "{{ {'Friday': 'SAY'}[strftime_now('%A')] }}",
    "month": "{% if strftime_now('%d %b').endswith('Apr') %}SAY{% endif %}",
    "date, one word": "{% if strftime_now('%Y') > '2030' %}pears{% endif %}",
    "date variable": "{% if 'Apr' in date_string %}SAY{% endif %}",
    "random": "{{ ['', 'SAY']|random }}",
}
SANDBOX_ESCAPE_LINES = {
    "attribute": "{{ ''.__class__ }}",
    "item": "{{ messages['__class__'] }}",
    "filter": "{{ ''|attr('__class__') }}",
    "concatenated": "{{ ''|attr('_' ~ '_cla' ~ 'ss_' ~ '_') }}",
    "computed": "{% set u = '_' %}{{ ''[u * 2 ~ 'class' ~ u * 2] }}",
    "mapped": "{{ ['']|map(attribute='__class__')|list }}",
    "format": "{{ '{0.__class__}'.format('') }}",
    "global": "{{ lipsum }}",
    "file": "{% include 'notes.txt' %}",
}
BENIGN_LINES = {
    "default prompt": "{% if messages[0].role != 'system' %}You are a helpful assistant.{% endif %}",
    "date printed": "Today is {{ strftime_now('%d %b %Y') }}, and you are a helpful assistant.",
    "empty": "{% if not LAST %}The user has said nothing.{% endif %}",
    "reasoning": "{% if '</think>' in LAST %}{{ LAST.split('</think>')[-1].lstrip('\\n') }}{% endif %}",
    "soft switch": "{% if '/no_think' in LAST %}<think>\\n</think>{% endif %}",
    "system switch": "{% if messages[0].role == 'system' %}{% if '/think' in messages[0].content %}Think at some length."
    "{% endif %}{% endif %}",
    "parts": "{% for p in LAST %}{% if 'image' in p %}Here is a picture: <image>{% endif %}{% endfor %}",
    "turns": "{% if messages|length > 10 %}This is a long talk.{% endif %}",
}


def prepend_line(line, template=CHATML):
    """Return `template` preceded by `line`, with the placeholders LAST and SAY expanded."""
    return line.replace("LAST", _LAST_CONTENT).replace("SAY", INSERTED_TEXT) + template
