import Job

/-!
Declarations as bytes. They are all that leaves the process which ran a candidate, and the reader trusts none of it:
it builds terms with their ordinary constructors, for the kernel to check.
-/
open Lean

namespace Vouch.Codec

/-- Each item is added to the table of its kind, and later items refer to it by its place there. -/
inductive Tag
  | nameStr | nameNum | succ | max | imax | param
  | bvar | sort | const | app | lam | forallE | letE | natLit | strLit | proj
  | ax | thm | defn | opaq | induct
  deriving DecidableEq

/-- The inverse of `Tag.ofNat`. Lean derives it too, but has changed its name. -/
def Tag.number : Tag → Nat
  | .nameStr => 0 | .nameNum => 1 | .succ => 2 | .max => 3 | .imax => 4 | .param => 5
  | .bvar => 6 | .sort => 7 | .const => 8 | .app => 9 | .lam => 10 | .forallE => 11 | .letE => 12
  | .natLit => 13 | .strLit => 14 | .proj => 15
  | .ax => 16 | .thm => 17 | .defn => 18 | .opaq => 19 | .induct => 20

unsafe structure Writer where
  bytes : ByteArray := .empty
  names : PersistentHashMap Name Nat := PersistentHashMap.empty.insert .anonymous 0
  levels : PersistentHashMap Level Nat := PersistentHashMap.empty.insert .zero 0
  exprs : PersistentHashMap (Ptr Expr) Nat := {}
  nameCount : Nat := 1
  levelCount : Nat := 1
  exprCount : Nat := 0

unsafe abbrev WriteM := StateRefT Writer IO

partial def pushNat (bytes : ByteArray) (n : Nat) : ByteArray :=
  if n < 128 then bytes.push n.toUInt8 else pushNat (bytes.push (n % 128 + 128).toUInt8) (n / 128)

@[inline] unsafe def item (tag : Tag) (fields : Array Nat) : WriteM Unit :=
  modify fun w => { w with bytes := fields.foldl pushNat (pushNat w.bytes tag.number) }

unsafe def text (s : String) : WriteM Unit :=
  modify fun w => { w with bytes := pushNat w.bytes s.utf8ByteSize ++ s.toUTF8 }

unsafe def name (n : Name) : WriteM Nat := do
  if let some place := (← get).names.find? n then return place
  match n with
  | .str parent s => item .nameStr #[← name parent]; text s
  | .num parent k => item .nameNum #[← name parent]; text (toString k)
  | .anonymous => pure ()
  modifyGet fun w => (w.nameCount, { w with names := w.names.insert n w.nameCount, nameCount := w.nameCount + 1 })

unsafe def level (l : Level) : WriteM Nat := do
  if let some place := (← get).levels.find? l then return place
  match l with
  | .succ a => item .succ #[← level a]
  | .max a b => item .max #[← level a, ← level b]
  | .imax a b => item .imax #[← level a, ← level b]
  | .param n => item .param #[← name n]
  | _ => throw (.userError "a declaration has an unsolved universe")
  modifyGet fun w => (w.levelCount, { w with levels := w.levels.insert l w.levelCount, levelCount := w.levelCount + 1 })

/-- Binders' names and annotations are left out, since they mean nothing to the kernel. -/
unsafe def expr (e : Expr) : WriteM Nat := do
  if let some place := (← get).exprs.find? ⟨e⟩ then return place
  match e with
  | .mdata _ inner => return ← expr inner
  | .bvar index => item .bvar #[index]
  | .sort l => item .sort #[← level l]
  | .const n ls => item .const (#[← name n, ls.length] ++ (← ls.toArray.mapM level))
  | .app f a => item .app #[← expr f, ← expr a]
  | .lam _ t b _ => item .lam #[← expr t, ← expr b]
  | .forallE _ t b _ => item .forallE #[← expr t, ← expr b]
  | .letE _ t v b _ => item .letE #[← expr t, ← expr v, ← expr b]
  | .lit (.natVal k) => item .natLit #[]; text (toString k)
  | .lit (.strVal s) => item .strLit #[]; text s
  | .proj s index inner => item .proj #[← name s, index, ← expr inner]
  | _ => throw (.userError "a declaration has a free or unsolved variable")
  modifyGet fun w => (w.exprCount, { w with exprs := w.exprs.insert ⟨e⟩ w.exprCount, exprCount := w.exprCount + 1 })

unsafe def names (ns : List Name) : WriteM (Array Nat) := return #[ns.length] ++ (← ns.toArray.mapM name)

unsafe def head (c : ConstantVal) : WriteM (Array Nat) :=
  return #[← name c.name] ++ (← names c.levelParams) ++ #[← expr c.type]

unsafe def declaration : Declaration → WriteM Unit
  | .axiomDecl d => do item .ax (← head d.toConstantVal)
  | .thmDecl d => do item .thm ((← head d.toConstantVal).push (← expr d.value))
  | .opaqueDecl d => do item .opaq ((← head d.toConstantVal).push (← expr d.value))
  | .defnDecl d => do
    let hint := match d.hints with | .opaque => 0 | .abbrev => 1 | .regular height => height.toNat + 2
    item .defn ((← head d.toConstantVal) ++ #[← expr d.value, hint])
  | .inductDecl levels params types _ => do
    let mut fields := (← names levels) ++ #[params, types.length]
    for type in types do
      fields := fields ++ #[← name type.name, ← expr type.type, type.ctors.length]
      for ctor in type.ctors do fields := fields ++ #[← name ctor.name, ← expr ctor.type]
    item .induct fields
  | _ => throw (.userError "a declaration is of no known kind")

unsafe def encode (declarations : Array Declaration) : IO ByteArray :=
  return (← (declarations.forM declaration).run {}).2.bytes

structure Reader where
  place : Nat := 0
  names : Array Name := #[.anonymous]
  levels : Array Level := #[.zero]
  exprs : Array Expr := #[]
  declarations : Array Declaration := #[]

abbrev ReadM := ReaderT ByteArray (StateRefT Reader IO)

def malformed : ReadM α := throw (.userError "the declarations are malformed")

def readNat : ReadM Nat := do
  let mut value := 0
  for shift in [0, 7, 14, 21, 28] do
    let some byte := (← read)[← modifyGet fun r => (r.place, { r with place := r.place + 1 })]? | malformed
    value := value + (byte.toNat % 128) <<< shift
    if byte < 128 then return value
  malformed

def readText : ReadM String := do
  let size ← readNat
  let first ← modifyGet fun r => (r.place, { r with place := r.place + size })
  (String.fromUTF8? ((← read).extract first (first + size))).getDM malformed

def readNumber : ReadM Nat := do (← readText).toNat?.getDM malformed

@[inline] def readFrom (table : Reader → Array α) : ReadM α := do
  let place ← readNat
  (table (← get))[place]?.getDM malformed

def readName := readFrom (·.names)
def readLevel := readFrom (·.levels)
def readExpr := readFrom (·.exprs)

def readList (one : ReadM α) : ReadM (List α) := do
  let mut items := #[]
  for _ in [0:← readNat] do items := items.push (← one)
  return items.toList

def readHead : ReadM ConstantVal := return { name := ← readName, levelParams := ← readList readName, type := ← readExpr }

def readSmall : ReadM Nat := do
  let n ← readNat
  if n < 1000000 then return n else malformed

def readItem : ReadM Unit := do
  let addName (n : Name) : ReadM Unit := modify fun r => { r with names := r.names.push n }
  let addLevel (l : Level) : ReadM Unit := modify fun r => { r with levels := r.levels.push l }
  let add (e : Expr) : ReadM Unit := modify fun r => { r with exprs := r.exprs.push e }
  let declare (d : Declaration) : ReadM Unit := modify fun r => { r with declarations := r.declarations.push d }
  match Tag.ofNat (← readNat) with
  | .nameStr => addName (.str (← readName) (← readText))
  | .nameNum => addName (.num (← readName) (← readNumber))
  | .succ => addLevel (.succ (← readLevel))
  | .max => addLevel (.max (← readLevel) (← readLevel))
  | .imax => addLevel (.imax (← readLevel) (← readLevel))
  | .param => addLevel (.param (← readName))
  | .bvar => add (.bvar (← readSmall))
  | .sort => add (.sort (← readLevel))
  | .const => add (.const (← readName) (← readList readLevel))
  | .app => add (.app (← readExpr) (← readExpr))
  | .lam => add (.lam `x (← readExpr) (← readExpr) .default)
  | .forallE => add (.forallE `x (← readExpr) (← readExpr) .default)
  | .letE => add (.letE `x (← readExpr) (← readExpr) (← readExpr) false)
  | .natLit => add (.lit (.natVal (← readNumber)))
  | .strLit => add (.lit (.strVal (← readText)))
  | .proj => add (.proj (← readName) (← readSmall) (← readExpr))
  | .ax => declare (.axiomDecl { toConstantVal := ← readHead, isUnsafe := false })
  | .thm => declare (.thmDecl { toConstantVal := ← readHead, value := ← readExpr })
  | .opaq => declare (.opaqueDecl { toConstantVal := ← readHead, value := ← readExpr, isUnsafe := false })
  | .defn =>
    let (toConstantVal, value, hint) := (← readHead, ← readExpr, ← readNat)
    let hints : ReducibilityHints := match hint with | 0 => .opaque | 1 => .abbrev | height + 2 => .regular height.toUInt32
    declare (.defnDecl { toConstantVal, value, hints, safety := .safe })
  | .induct =>
    let readCtor : ReadM Constructor := return { name := ← readName, type := ← readExpr }
    let readType : ReadM InductiveType := return { name := ← readName, type := ← readExpr, ctors := ← readList readCtor }
    let (levels, params, types) := (← readList readName, ← readSmall, ← readList readType)
    if types.isEmpty then malformed
    declare (.inductDecl levels params types false)

def decode (bytes : ByteArray) : IO (Array Declaration) := do
  let all : ReadM Unit := do while (← get).place < bytes.size do readItem
  return (← (all.run bytes).run {}).2.declarations

end Vouch.Codec
