"""Jira exports in the user's language. These are its Spanish, French and German names, by English name."""

from covey.taskfile.fields import normalize_column_name

_COLUMNS = {
    "summary": "Resumen, Résumé, Zusammenfassung",
    "issuekey": "Clave de incidencia, Clé de ticket, Vorgangsschlüssel",
    "issueid": "ID de la incidencia, ID de ticket, Vorgangs-ID",
    "issuetype": "Tipo de incidencia, Type de ticket, Vorgangstyp",
    "status": "Estado, État",
    "statuscategory": "Categoría de estado, Catégorie d'état, Statuskategorie",
    "resolution": "Resolución, Résolution, Lösung",
    "priority": "Prioridad, Priorité, Priorität",
    "assignee": "Persona asignada, Personne assignée, Zugewiesene Person",
    "description": "Descripción, Beschreibung",
    "environment": "Entorno, Environnement, Umgebung",
    "labels": "Etiquetas, Étiquettes",
    "duedate": "Fecha de vencimiento, Date d'échéance, Fälligkeitsdatum",
    "parent": "Principal, Übergeordnet",
    "parentkey": "Clave principal, Clé parent",
    "inwardissuelinkblocks": "Enlace a la incidencia interna (Blocks)",
    "outwardissuelinkblocks": "Enlace de incidencia saliente (Blocks)",
}
_VALUES = {
    "Done": "Listo, Finalizada, Terminé, Terminé(e), Fertig, Erledigt",
    "To Do": "Por hacer, Tareas por hacer, A faire, À faire, Zu erledigen",
    "In Progress": "En curso, En cours, In Arbeit",
    "Unresolved": "Sin resolver, Non résolu, Nicht erledigt",
}

COLUMN_KEYS = {
    normalize_column_name(name): key for key, names in _COLUMNS.items() for name in names.split(", ")
}
_ENGLISH_VALUES = {name.casefold(): value for value, names in _VALUES.items() for name in names.split(", ")}


def translate_value(name: str) -> str:
    """Return the English name of the status or resolution `name`, or `name` if it has none."""
    return _ENGLISH_VALUES.get(name.casefold(), name)
