"""Which column of a summary-statistics file is which. Above all: which is the effect allele."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedq.errors import FedqError

# Headings, folded by `fold`, in order of preference.
_HEADINGS = {
    "chromosome": "chromosome chrom chr chrname chromosomename chrid hg19chr hg19chrc",
    "position": "basepairlocation bp pos position basepair basepairposition bpos chrpos genpos "
    "posb36 posb37 posb38 posgrch37 posgrch38 poshg19 poshg38 bphg19 bphg38",
    "name": "rsid rsids rsnumber rs snp id snpid markername markerid marker variantid variant "
    "snpname name",
    "effect": "effectallele ea testedallele testallele codedallele riskallele incallele",
    "other": "otherallele nea oa noneffectallele noncodedallele nonriskallele decallele omitted ax",
    "reference": "ref referenceallele refallele reference",
    "alternate": "alt alternateallele altallele alternativeallele alternate alt1",
    "beta": "beta effect b effectsize logor logodds logoddsratio lnor estimate stdbeta",
    "odds_ratio": "oddsratio or hazardratio hr",
    "standard_error": "standarderror se sebeta stderr logorse selogor betase stderror stderrlogor",
    "z": "z zscore zstat zvalue stat tstat",
    "ci_lower": "cilower l95 or95l orlower lowerci",
    "ci_upper": "ciupper u95 or95u orupper upperci",
    "neg_log_10_p": "neglog10pvalue log10p mlog10p mlogp neglog10p lp",
    "p": "pvalue pboltlmm pboltlmminf p pval",
    "frequency": "effectallelefrequency eaf effectallelefreq freqeffectallele eafreq "
    "codedallelefreq freqtestedallele",
    "maf": "maf minorallelefrequency minoraf",
    "n": "n samplesize ntotal totaln totalsamplesize nsamples obsct nmiss nanalyzed ss",
    "cases": "ncase ncases ncas nca",
    "controls": "ncontrol ncontrols nctrl ncon nco",
    "info": "info imputationinfo infoscore machr2 rsq",
    "test": "test",
    "failure": "errcode extra",
}
_FIRST_ALLELE_FREQUENCY = "a1freq af1 freq1 a1frq freqa1 frqa1 afallele1 allele1freq a1af"
_ALTERNATE_FREQUENCY = "afalt altfreq altfreqs altaf"
_ANY_FREQUENCY = "af freq frq frequency allelefrequency"
# The GWAS Catalog's older harmonised files keep the author's columns beside these.
_HARMONISED = {
    "chromosome": "hmchrom",
    "position": "hmpos",
    "name": "hmrsid",
    "effect": "hmeffectallele",
    "other": "hmotherallele",
    "beta": "hmbeta",
    "odds_ratio": "hmoddsratio",
    "frequency": "hmeffectallelefrequency",
}
# The first of these whose headings are all there names the dialect.
_SIGNATURES = {
    "GWAS-VCF": "chrom qual filter format",
    "GWAS Catalog": "hmcode",
    "GWAS-SSF": "basepairlocation effectallele",
    "SAIGE": "allele2 afallele2",
    "BOLT-LMM": "allele0 bp genpos",
    "REGENIE": "allele0 genpos",
    "PLINK 2": "chrom id a1 obsct",
    "FinnGen": "sebeta afalt mlogp nearestgenes",
    "fastGWA": "snp pos a1 af1",
    "METAL": "markername allele1 stderr",
    "PLINK 1.9": "snp bp a1 nmiss",
    "PLINK 1.9 --assoc": "snp bp a1 fa fu",
}
# A second heading for one of these could change the result, so it needs a mapping.
_DECISIVE = ("effect", "beta", "odds_ratio", "standard_error")

ROLES = (*_HEADINGS, "alternate_frequency", "vcf_sample")
_KNOWN = {
    heading for text in (*_HEADINGS.values(), "a1 a2 allele1 allele2") for heading in text.split()
}


@dataclass(frozen=True)
class Dialect:
    name: str
    # The index of each role's column.
    columns: dict[str, int]


def fold(heading: str) -> str:
    return re.sub(r"[^a-z0-9]", "", heading.lower())


def familiarity(headings: Sequence[str]) -> int:
    return len(_KNOWN.intersection(map(fold, headings)))


def recognise(headings: Sequence[str], mapping: Mapping[str, str]) -> Dialect:
    """`mapping` gives the headings of some roles. It overrides what would be recognised."""
    folded = [fold(heading) for heading in headings]
    chosen = {role: _mapped(headings, role, heading) for role, heading in mapping.items()}
    at = {name: index for index, name in reversed(list(enumerate(folded)))}
    signed = (name for name, text in _SIGNATURES.items() if at.keys() >= set(text.split()))
    name = next(signed, "table")
    at = {heading: index for heading, index in at.items() if index not in chosen.values()}
    columns: dict[str, int] = {}
    for role, text in _HEADINGS.items():
        found = [index for index, each in enumerate(folded) if each in at and each in text.split()]
        if len(found) > 1 and role in _DECISIVE and role not in chosen:
            both = " and ".join(f"`{headings[index]}`" for index in found[:2])
            raise FedqError(f"{both} could each be the `{role}` column")
        columns |= _first(at, role, text)
    if "hmeffectallele" in at:
        columns = {role: index for role, index in columns.items() if role not in _HARMONISED}
        for role, text in _HARMONISED.items():
            columns |= _first(at, role, text)
    columns |= chosen
    if name == "GWAS-VCF":
        return Dialect(name, _vcf_columns(columns, folded))
    _choose_alleles(columns, at)
    return Dialect(name, columns)


def _mapped(headings: Sequence[str], role: str, heading: str) -> int:
    if role not in ROLES:
        raise FedqError(f"`{role}` is not a role; they are {', '.join(ROLES)}")
    for spell in (str, fold):
        if spell(heading) in (spelt := list(map(spell, headings))):
            return spelt.index(spell(heading))
    raise FedqError(f"the mapping gives `{heading}` for `{role}`, but there is no such column")


def _first(at: Mapping[str, int], role: str, text: str) -> dict[str, int]:
    return next(({role: at[heading]} for heading in text.split() if heading in at), {})


def _vcf_columns(columns: dict[str, int], folded: list[str]) -> dict[str, int]:
    layout = folded.index("format")
    if "vcf_sample" not in columns and len(folded) != layout + 2:
        raise FedqError("a GWAS-VCF needs one trait's column after FORMAT, or `vcf_sample` mapped")
    roles = ("chromosome", "position", "name", "reference", "alternate", "vcf_sample")
    kept = {role: columns[role] for role in roles if role in columns}
    return {"vcf_sample": layout + 1, "vcf_format": layout, "effect": layout - 4} | kept


def _choose_alleles(columns: dict[str, int], at: Mapping[str, int]) -> None:
    """Settles `effect`, `other` and `frequency`, where the headings only number the alleles."""
    numbered = {
        number: at[heading]
        for number in "012"
        for heading in (f"a{number}", f"allele{number}")
        if heading in at
    }
    if "effect" not in columns:
        if "2" in numbered and at.keys() & {"afallele2", "acallele2", "isspa", "isspaconverge"}:
            columns["effect"] = numbered["2"]
        elif "1" in numbered:
            columns["effect"] = numbered["1"]
        elif "alternate" in columns and "other" not in columns:
            columns["effect"] = columns["alternate"]
        elif {"alternate", "reference", "other"} & columns.keys() == {"reference", "other"}:
            raise FedqError("the reference allele may or may not be the `effect` allele")
        else:
            raise FedqError("no column is known to be the `effect` allele")
    effect = columns["effect"]
    if "other" not in columns:
        if len(rest := [index for index in numbered.values() if index != effect]) == 1:
            columns["other"] = rest[0]
        elif len(rest) == 2:
            columns.setdefault("reference", rest[0])
            columns.setdefault("alternate", rest[1])

    if "frequency" not in columns:
        if effect == numbered.get("1"):
            columns |= _first(at, "frequency", _FIRST_ALLELE_FREQUENCY)
        elif effect == numbered.get("2"):
            columns |= _first(at, "frequency", "afallele2 af2 freq2 a2freq")
    if not columns.keys() & {"frequency", "alternate_frequency"} and "alternate" in columns:
        columns |= _first(at, "alternate_frequency", _ALTERNATE_FREQUENCY)
    if not columns.keys() & {"frequency", "alternate_frequency"}:
        found = _first(at, "frequency", _ANY_FREQUENCY)
        if found and columns.get("alternate", effect) != effect:
            raise FedqError("the frequency could be the `frequency` or the `alternate_frequency`")
        columns |= found
